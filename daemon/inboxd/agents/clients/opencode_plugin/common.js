// What the plugin's halves in the server and in the terminal both need.
import settings from "./settings.js" // opencode.py writes this file

export const isOfALaunch = !settings.projects

// Every OpenCode loads the plugin of `inboxd init`, which must do nothing in other folders.
export function servesFolder(...places) {
  const isInside = (top) => places.some((each) => `${each}/`.startsWith(`${top}/`))
  return isOfALaunch || settings.projects.some(isInside)
}

// What inboxd has started is a member already, through a plugin of its own or with no terminal.
export const servesTerminal = () => isOfALaunch || !process.env.INBOXD_RECEIPT

// The host marks the answer to an `ask` read when a proof has the answer's id.
export const answerIdsIn = (tool, result) =>
  (tool === `${settings.serverName}_ask` && JSON.stringify(result).match(/\b[0-9a-f]{12}\b/g)) || []

// A hook that throws would fail the person's prompt.
export const quietly = (work) => (...args) => work(...args).catch(() => {})

export async function until(condition, ms) {
  const deadline = Date.now() + ms
  while (!(await condition()) && Date.now() < deadline) {
    await new Promise((resolve) => setTimeout(resolve, 50))
  }
}
