// Sends COUNT messages to FILE, GAP ms apart, and prints how it went as JSON.
//   node writer.js locking|lockless FILE NAME COUNT GAP
// `locking` behaves as Claude Code does, and `lockless` as agent-cli does.
const fs = require("fs");

const [mode, file, name, count, gap] = process.argv.slice(2);
const entry = (text) => ({ from: name, text, timestamp: new Date().toISOString(), read: false });
const withEntry = (text) =>
  JSON.stringify([...JSON.parse(fs.readFileSync(file, "utf8")), entry(text)], null, 2);

async function locking(text) {
  // Eleven tries in about 0.67 s.
  const retries = { retries: 10, minTimeout: 5, maxTimeout: 100 };
  const release = await require("proper-lockfile").lock(file, { retries });
  try {
    const temp = `${file}.tmp.${process.pid}`;
    fs.writeFileSync(temp, withEntry(text));
    fs.renameSync(temp, file);
  } finally {
    await release();
  }
}

async function lockless(text) {
  fs.writeFileSync(file, withEntry(text));
}

(async () => {
  const result = { sent: [], gaveUp: 0, threw: [] };
  for (let number = 0; number < Number(count); number++) {
    try {
      await { locking, lockless }[mode](`${name} ${number}`);
      result.sent.push(`${name} ${number}`);
    } catch (error) {
      if (error.code === "ELOCKED") result.gaveUp++;
      else result.threw.push(String(error));
    }
    await new Promise((resolve) => setTimeout(resolve, Number(gap)));
  }
  console.log(JSON.stringify(result));
})();
