// Copilot's extension, which only wakes it: its hooks bring the mail. It runs as Copilot's child.
import { joinSession } from "@github/copilot-sdk/extension"
import { quietly, Seat } from "./seat.js"
import settings from "./settings.js"

const session = await joinSession({})
new Seat(settings.sessions, session.sessionId.slice(-12), {
  terms: { only_when_idle: true },
  onWake: quietly(async (prompt) => session.send({ prompt })),
})
