"""A team on several machines, over NATS JetStream.

Mail for a member of another machine is written to its local inbox as ever. `outbound` consumes it
into the server's stream, and `transit` keeps a copy. The other machine's `inbound` fetches it, has
`landing` append it to the real inbox, and sends a confirmation, at which the copy is removed.

These words are used throughout:

- An announcement is what one machine tells the others: which members live on it.
- A guest is a member that lives on another machine. Its inbox here holds only mail on its way out.
- A mirror is a team that the bridge made because another machine has it. It is removed when no
  machine has the original any more.
- A caller is a sender on this machine that we do not announce. On the machine that gets its mail
  it is a visitor, and the answers to a visitor are sent back.
- A confirmation tells a sender's machine that its mail is on the recipient's disk.
"""
