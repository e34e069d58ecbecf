// inboxd's plugin for OpenCode's screen. It tells opencode.js which session is shown,
// since the server, where that plugin runs, hears nothing of /new or /sessions.
export default {
  id: "inboxd",
  async tui(api) {
    const channel = new BroadcastChannel("inboxd-screen")
    channel.onmessage = () => {
      const { name, params } = api.route.current
      channel.postMessage({ name, params: { sessionID: params?.sessionID } })
    }
    api.lifecycle.onDispose(() => channel.close())
  },
}
