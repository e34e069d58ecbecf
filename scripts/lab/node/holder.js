// Holds FILE's lock with proper-lockfile until standard input closes.
//   node holder.js FILE [STALE_MS]
const [file, stale = 10000] = process.argv.slice(2);

require("proper-lockfile")
  .lock(file, { stale: Number(stale) })
  .then(
    (release) => {
      console.log("held");
      process.stdin.on("end", release).resume();
    },
    (error) => console.log(error.code),
  );
