// Plays a cluster through one scale-up. Heliostat decides and launches; this program is the nodes.
import { setTimeout as sleep } from "node:timers/promises";
import { ConnectError } from "@connectrpc/connect";
import { InstanceState } from "./gen/heliostat/api/instances/v1/instances_pb.js";
import { connect } from "./heliostat.js";

const TASKS = 6; // Of one CPU each.
const PATIENCE_MS = 60_000;

const { autoscaler, instances, state, close } = connect();
/** The latest heartbeat of each worker that has joined, by its machine's id. */
const workers = new Map();
let waiting = TASKS;

/** A node that is silent for 30 s is dropped, so each report repeats them all. */
async function report() {
  const waitingBundles = waiting ? [{ resources: { CPU: 1 }, count: BigInt(waiting) }] : [];
  const head = { nodeId: "head", instanceId: "head", nodeType: "head", isHead: true };
  // Workers go first, so that the work never seems to be nowhere.
  for (const heartbeat of [...workers.values(), { ...head, waitingBundles }]) {
    await state.heartbeat(heartbeat);
  }
}

/** Starts a node on a new machine, and gives it as many tasks as it has room for. */
function join(instance, spec) {
  const { resources } = spec.nodeTypes.find((type) => type.name === instance.nodeType);
  const tasks = Math.min(waiting, resources.CPU);
  waiting -= tasks;
  workers.set(instance.id, {
    nodeId: instance.id,
    instanceId: instance.id,
    nodeType: instance.nodeType,
    totalResources: resources,
    availableResources: { ...resources, CPU: resources.CPU - tasks },
  });
}

async function followLaunches() {
  const seen = new Map();
  // The timer of `timeoutMs` would keep the process alive after we have left the loop.
  const deadline = { signal: AbortSignal.timeout(PATIENCE_MS), timeoutMs: 0 };
  for await (const { fleet } of instances.watchFleet({}, deadline)) {
    const launched = fleet.instances.filter((instance) => !instance.isHead);
    for (const instance of launched.filter((each) => seen.get(each.id) !== each.state)) {
      seen.set(instance.id, instance.state);
      const { id, nodeType, reason } = instance;
      console.log(`${id} (${nodeType}) is ${InstanceState[instance.state]}: ${reason.message}`);
      if (instance.state === InstanceState.STARTING) join(instance, fleet.spec);
    }
    if (!waiting && launched.every((each) => each.state === InstanceState.RUNNING)) return;
    await report();
  }
  throw new Error("the server ended the watch");
}

/** The status is that of the latest round, which may be a moment behind the fleet. */
async function settledStatus() {
  for (const end = Date.now() + PATIENCE_MS; Date.now() < end; await sleep(100)) {
    const { status } = await autoscaler.getStatus({});
    if (!status.demand.length && status.usage.CPU?.used === TASKS) return status;
  }
  throw new Error("the demand has not gone");
}

try {
  await report();
  console.log(`The head has ${TASKS} tasks waiting.`);
  await followLaunches();
  const { used, total } = (await settledStatus()).usage.CPU;
  console.log(`Nothing waits: ${workers.size} workers, ${used} of ${total} CPUs in use.`);
} catch (error) {
  console.error(`The scale-up failed: ${ConnectError.from(error).message}`);
  process.exitCode = 1;
} finally {
  close();
}
