"""A name, `drafter=` and `weights=` become a `LoadPlan` in `plan.py`, and that becomes a model in `build.py`."""
