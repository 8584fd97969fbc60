"""The code that runs inside the sandbox. Only this folder is mounted there, so it imports nothing else of ours.

A solution and its tests run in separate sandboxes. The tests hold the expected values and give the verdict, and the
solution can only answer their calls.

start     applies the limits, and runs one of the next four modules
program   runs a completion's code as a script
snippet   runs the code of a call to the Python tool
solution  loads a completion's code, and answers the tests' calls
tester    runs the tests, and reports each verdict
entry     calls the function or the method of `Solution` that a row names
compare   compares a result or an output with the expected one
nodes     has LeetCode's linked lists and trees
channel   carries calls between the tests and the solution
values    encodes arguments and results as JSON
proxy     represents an object that lives in the other process
"""
