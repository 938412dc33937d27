"""Requests in, tokens out: the step, the scheduler, and sampling."""
