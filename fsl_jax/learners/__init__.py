"""Learners: methods that change the backbone's weights. `base.py` has the contract."""
