// The half of the plugin that runs in the server. OpenCode 1 calls `server`, and 2 calls `setup`.
import settings from "./settings.js"
import { server } from "./v1.js"
import { setup } from "./v2.js"

export default { id: settings.id, server, setup }
