// Clients of one `heliostat run`, found by the variables that the command line reads.
// For a server that made its own token, set HELIOSTAT_TOKEN=$(heliostat token).
import { readFileSync } from "node:fs";
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";
import { AutoscalerService } from "./gen/heliostat/api/autoscaler/v1/autoscaler_pb.js";
import { InstancesService } from "./gen/heliostat/api/instances/v1/instances_pb.js";
import { StateService } from "./gen/heliostat/api/state/v1/state_pb.js";

export function connect(env = process.env) {
  const file = env.HELIOSTAT_TOKEN_FILE;
  const token = (file ? readFileSync(file, "utf8") : env.HELIOSTAT_TOKEN)?.trim();
  const authorize = (next) => (request) => {
    if (token) request.header.set("authorization", `Bearer ${token}`);
    return next(request);
  };
  const tls = env.HELIOSTAT_TLS_CERT
    ? {
        cert: readFileSync(env.HELIOSTAT_TLS_CERT),
        key: readFileSync(env.HELIOSTAT_TLS_KEY),
        ca: readFileSync(env.HELIOSTAT_TLS_CA),
      }
    : undefined;
  const baseUrl = `${tls ? "https" : "http"}://${env.HELIOSTAT_ADDRESS ?? "127.0.0.1:7460"}`;
  const sessionManager = new Http2SessionManager(baseUrl, {}, tls);
  const transport = createGrpcTransport({
    baseUrl,
    sessionManager,
    interceptors: [authorize],
    defaultTimeoutMs: 10_000,
  });
  return {
    autoscaler: createClient(AutoscalerService, transport),
    instances: createClient(InstancesService, transport),
    state: createClient(StateService, transport),
    close: () => sessionManager.abort(),
  };
}
