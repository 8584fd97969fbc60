"""What the commands before and after a run do. `pipeline/cli.py` reads their arguments."""
