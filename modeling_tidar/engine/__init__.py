"""Requests in, tokens out: the engine, the interface of a runner, and the plain runner."""
