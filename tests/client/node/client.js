// A client made from the public proto alone: node client.js inference.proto HOST:PORT
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [proto, address] = process.argv.slice(2);
const definition = protoLoader.loadSync(proto, { enums: String, defaults: true });
const { InferenceService } = grpc.loadPackageDefinition(definition).tectum.v1;
const client = new InferenceService(address, grpc.credentials.createInsecure());
const messages = [{ role: "user", parts: [{ text: "Hello" }] }];

async function ask(request, { cancel = false } = {}) {
  const call = client.generate({ messages, ...request });
  let text = "";
  try {
    for await (const response of call) {
      text += response.text;
      if (cancel) call.cancel();
    }
    return { text };
  } catch (error) {
    return { code: grpc.status[error.code], details: error.details };
  }
}

const results = {
  streamed: await ask({ sampling: { maxTokens: 8, temperature: 0, ignoreEos: true } }),
  cancelled: await ask({ sampling: { n: 32, ignoreEos: true } }, { cancel: true }),
  refused: await ask({ model: "other" }),
};
console.log(JSON.stringify(results));
client.close();
