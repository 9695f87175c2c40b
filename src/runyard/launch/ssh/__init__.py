"""Targets behind ssh. `agent` starts what runs on the other machine; `submit` and `manage` start here."""
