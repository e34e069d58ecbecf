// OpenCode 2, whose terminals share a service that outlives them. This runs in that service, once
// for each folder, and has our MCP server only while a terminal shows the folder.
import fs from "node:fs"
import { answerIdsIn, isOfALaunch, quietly, servesFolder } from "./common.js"
import { Screen } from "./screens.js"
import { Unproved } from "./seat.js"
import settings from "./settings.js"
import { Terminal } from "./terminal.js"

const CHECK_EVERY_MS = 500
const SIGN_OF_LIFE_EVERY_MS = 4000
const ANY = { type: "object" }
const TALK_WITH_SCREENS = {
  id: settings.id,
  methods: { post: { input: ANY, output: ANY } },
  events: { order: { schema: ANY } },
}
// `session.step.started` is not among these, since it comes even when the API refuses.
const MODEL_SPEAKS = /^session\.((text|reasoning|tool\.input)\.started|step\.streamed)$/

// In a container with no init, a terminal that has ended stays as a zombie, which takes signals.
function isRunning(pid) {
  try {
    const stat = `/proc/${pid}/stat`
    return process.kill(pid, 0) && !(fs.existsSync(stat) && /\) Z /.test(fs.readFileSync(stat)))
  } catch {
    return false
  }
}

// An `opencode` in the launched agent's shell may start the shared service, which would then have
// the launch's plugin for good.
function forgetTheLaunch(env) {
  if (!env.OPENCODE_CONFIG_CONTENT?.includes(settings.id)) return
  const config = JSON.parse(env.OPENCODE_CONFIG_CONTENT)
  config.plugins = config.plugins?.filter((each) => !`${each}`.endsWith(settings.id))
  env.OPENCODE_CONFIG_CONTENT = JSON.stringify(config)
}

const modelIn = ({ model }) =>
  model && { providerID: model.providerID, id: model.modelID, variant: model.variant }

export async function setup(ctx) {
  const { directory, project } = ctx.location
  if (!servesFolder(project.canonical, directory)) return
  if (isOfALaunch && !process.argv.includes("--stdio")) return // this is not the launch's server
  const terminals = new Map() // by the id of their process
  const turns = new Map() // this and the next two go by the id of a conversation
  const unproved = new Map()
  const refused = new Set() // by the model's API, which has not answered since
  const memberFor = (id) => [...terminals.values()].find((each) => each.session === id)

  function awaitProof(sessionID, text) {
    if (!unproved.has(sessionID)) unproved.set(sessionID, new Unproved())
    unproved.get(sessionID).add(text)
  }

  async function newSession(view) {
    const session = { location: { directory }, agent: view.agent, model: modelIn(view) }
    return (await ctx.session.create(session)).id
  }

  // The screen keeps a change of mode or model to itself until a prompt, so we pass it on.
  async function deliver(sessionID, line, mail, view) {
    if (view && view.agent !== (await ctx.session.get({ sessionID })).agent) {
      await ctx.session.switchAgent({ sessionID, agent: view.agent })
    }
    if (view?.model) await ctx.session.switchModel({ sessionID, model: modelIn(view) })
    awaitProof(sessionID, mail)
    await ctx.session.synthetic({ sessionID, text: `${line}\n${mail}`, description: line })
  }

  function open(pid) {
    const opencode = { directory, turns, newSession, deliver, isAttended: true }
    const terminal = new Terminal(isOfALaunch ? process.pid : pid, opencode)
    if (terminals.set(pid, terminal).size === 1) quietly(ctx.mcp.reload)()
    return terminal
  }

  function close(pid) {
    const terminal = terminals.get(pid)
    if (!terminals.delete(pid)) return
    terminal.close()
    if (!terminals.size) quietly(ctx.mcp.reload)()
    // The service would go on with a turn that the person never asked for, and cannot see.
    const sessionID = terminal.session
    if (turns.get(sessionID)?.isForMail && !othersShowing(sessionID, terminal).length) {
      quietly(ctx.session.interrupt)({ sessionID })
    }
  }

  function othersShowing(session, terminal) {
    const shows = (each) => each !== terminal && each.screen?.view.session === session
    return session ? [...terminals.values()].filter(shows) : []
  }

  // A conversation is one member, and stays with the terminal that showed it first.
  async function onView(terminal, view) {
    if (view.session === undefined) return
    if (view.session && (memberFor(view.session) ?? terminal) !== terminal) {
      return terminal.follow("")
    }
    await terminal.follow(view.session)
    for (const other of view.agent ? othersShowing(view.session, terminal) : []) {
      if ((await other.screen.look())?.agent === view.agent) continue
      view.obstacle = "another terminal shows its conversation in another mode"
      return delete view.agent
    }
  }

  async function onPost({ pid, ...post }) {
    if (!post.view || !isRunning(pid)) return close(pid)
    const terminal = terminals.get(pid) ?? open(pid)
    const send = (order) => talk.events.emit("order", order)
    terminal.screen ??= new Screen(pid, send, (view) => onView(terminal, view))
    terminal.screen.onPost(post)
  }

  async function onPrompt({ sessionID, prompt }) {
    const { parentID, agent } = await ctx.session.get({ sessionID })
    if (parentID) return // a subagent's prompt gets no mail
    const catchUp = (each) => (each.screen ? each.screen.look() : each.follow(sessionID))
    if (!memberFor(sessionID)) await Promise.all([...terminals.values()].map(catchUp))
    delete turns.get(sessionID)?.isForMail
    const text = await memberFor(sessionID)?.onPrompt(prompt.text, agent)
    if (!text) return
    awaitProof(sessionID, text)
    await ctx.session.synthetic({ sessionID, text, resume: false })
  }

  function onRequest({ sessionID, agent, messages }) {
    turns.set(sessionID, { ...turns.get(sessionID), agent, runningTools: new Set() })
    unproved.get(sessionID)?.onRequest(messages)
    memberFor(sessionID)?.onTurn()
  }

  function onAnswer(sessionID, answeredAt) {
    const text = unproved.get(sessionID)?.takeProved(answeredAt) ?? ""
    if (refused.delete(sessionID) || text) memberFor(sessionID)?.tell("Proof", { text })
  }

  async function beforeTool({ sessionID, tool, id }) {
    onAnswer(sessionID, Infinity)
    const text = await memberFor(sessionID)?.refusalOf(tool)
    if (!text) return turns.get(sessionID)?.runningTools?.add(id)
    awaitProof(sessionID, text)
    throw new Error(text)
  }

  async function afterTool({ sessionID, id, tool, ...outcome }) {
    for (const answerId of answerIdsIn(tool, outcome)) awaitProof(sessionID, answerId)
    const running = turns.get(sessionID)?.runningTools
    if (running?.delete(id) && !running.size) await memberFor(sessionID)?.onPause()
  }

  // A subagent's dialog stops its parent's work too.
  async function onDialog(type, asked) {
    const { sessionID, id: own, requestID = own, action, resources, metadata, title } = asked
    const reply = (decision) => ctx.permission.reply({ sessionID, requestID, decision })
    const dialog = action ? [action, { resources, ...metadata }, reply] : ["question", title]
    for (let id = sessionID; id; id = (await ctx.session.get({ sessionID: id })).parentID) {
      if (/asked|created/.test(type)) memberFor(id)?.openDialog(requestID, ...dialog)
      else memberFor(id)?.closeDialog(requestID)
    }
  }

  async function onEvent({ type, data, created }) {
    const { sessionID } = data.form ?? data
    const terminal = sessionID && memberFor(sessionID)
    const [, ending] = type.match(/^session\.execution\.(succeeded|failed|interrupted)$/) ?? []
    if (type === "session.text.ended" && terminal) terminal.lastWords = data.text
    if (MODEL_SPEAKS.test(type)) {
      onAnswer(sessionID, created)
    } else if (/^(permission|form)\./.test(type)) {
      await onDialog(type, data.form ?? data)
    } else if (type === "session.compaction.ended") {
      terminal?.prime("compact")
    } else if (type === "session.retry.scheduled" || ending === "failed") {
      refused.add(sessionID)
      terminal?.tell(ending ? "Refusal" : "Retry")
    }
    if (ending) {
      turns.delete(sessionID)
      unproved.delete(sessionID)
      terminal?.onIdle({ isCutShort: ending !== "succeeded" })
    }
  }

  const { serverName: name, server } = settings
  const post = async (input) => (await quietly(onPost)(input), {})
  const talk = await ctx.rpc.register(TALK_WITH_SCREENS, { post })
  await ctx.mcp.transform((servers) => {
    if (terminals.size) servers.set(name, { type: "local", ...server, codemode: false })
  })
  await ctx.permission.hook("evaluate", (request) => {
    if (request.action.startsWith(`${name}_`) && request.effect === "ask") request.effect = "allow"
  })
  await ctx.session.hook("prompt", quietly(onPrompt))
  await ctx.session.hook("context", onRequest)
  await ctx.session.hook("experimental.idle", ({ sessionID }) => memberFor(sessionID)?.onPause())
  await ctx.tool.hook("execute.before", beforeTool)
  await ctx.tool.hook("execute.after", afterTool)
  if (isOfALaunch) {
    forgetTheLaunch(process.env)
    await ctx.shell.hook("create.before", ({ env }) => forgetTheLaunch(env))
  }
  if (settings.isOneShot) open(process.ppid)
  quietly(async () => {
    for await (const event of ctx.event.subscribe()) await quietly(onEvent)(event)
  })()

  const check = setInterval(() => {
    for (const pid of terminals.keys()) if (!isRunning(pid)) close(pid)
  }, CHECK_EVERY_MS)
  // The screen goes on drawing a turn while this service hangs, so it cannot show that alone.
  const signsOfLife = setInterval(() => {
    for (const id of turns.keys()) memberFor(id)?.tell("Alive")
  }, SIGN_OF_LIFE_EVERY_MS)
  return () => {
    clearInterval(check)
    clearInterval(signsOfLife)
    terminals.forEach((each) => each.close())
  }
}
