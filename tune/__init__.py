"""The home of sweeps over Ray Tune. It holds no code: this release trains one config at a time."""
