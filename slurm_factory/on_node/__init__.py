"""What a job script runs on the compute node, around the task's own command.

Each submission copies these files next to the job scripts. The Python programs run by their path,
on the job's Python, so they import nothing of draftline and only the standard library.
"""
