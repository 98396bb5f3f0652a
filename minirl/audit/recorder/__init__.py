"""The part of the audit that runs inside the user's script. It records, and judges nothing.

It is loaded by path into whichever Python the script uses, from 3.9 on. So it imports nothing else
of minirl, and imports numpy and torch only after the script has.
"""
