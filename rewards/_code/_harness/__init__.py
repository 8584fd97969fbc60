"""What runs inside the sandbox of `code`. It is mounted there alone, so it imports nothing else of this package.

A solution and its tests run in two sandboxes. The tests hold the expected values and give the verdict; all that a
solution can do to them is answer their calls.
"""
