"""The one way in which leaktop writes a user's files.

leaktop runs as root, often in directories that other users can write to, and a recording may be all that is
left of a week's run. So `places` finds where a path leads without following another user's link, `writing`
replaces a file whole or not at all, and `clashes` refuses a command whose files would destroy each other.
"""
