"""What every kind of actor needs from the machines that it runs on.

- `placement`: the resources and nodes that a role's actors ask Ray for.
- `driver_files`: brings the driver's files and secrets to other nodes.
- `compiler`: checks that a GPU node has the C compiler that Triton needs.
- `storage`: folders on a disk or in an object store.
- `repeated_warnings`: shows only some of a warning that keeps coming.
- `scratch`: temporary folders that are cleaned up even after a kill.
- `deadline`, `stopwatch`, `garbage`: waiting with a time limit, measuring time, and collecting garbage less often.
"""
