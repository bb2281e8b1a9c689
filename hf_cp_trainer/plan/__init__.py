"""The plan of one forward call: what the batch means, which rank holds each token, and how tokens move between ranks.

A plan is made on the host, and can be built and tested for any rank without a process group.
Only running a `Route` communicates.
"""
