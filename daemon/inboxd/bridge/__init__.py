"""A team on several machines, over NATS JetStream.

Mail for a member of another machine is written to its local inbox as ever. `outbound` consumes it
into the server's stream, and the other machine's `inbound` appends it to the real inbox.

These words are used throughout:

- An announcement is what one machine tells the others: which members live on it.
- A guest is a member that lives on another machine. Its inbox here holds only mail on its way out.
- A mirror is a team that the bridge made because a glob matched another machine's team. It is
  removed when no machine has the original any more.
"""
