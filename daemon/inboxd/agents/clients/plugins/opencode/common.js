// What the plugin's halves in the server and in the terminal both need.
import { idsIn, isInside } from "./seat.js"
import settings from "./settings.js"

export { quietly, until } from "./seat.js"

export const isOfALaunch = !settings.projects

// Every OpenCode loads the plugin of `inboxd init`, which must do nothing in other folders.
export const servesFolder = (...places) =>
  isOfALaunch || places.some((each) => isInside(each, settings.projects))

// What inboxd has started is a member already, through a plugin of its own or with no terminal.
export const servesTerminal = () => isOfALaunch || !process.env.INBOXD_RECEIPT

export const answerIdsIn = (tool, result) =>
  tool === `${settings.serverName}_ask` ? idsIn(result) : []
