// Lists the routes of the OpenAPI description with their fields, and lets the reader try each.

const LIMITS = {
  minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<", minItems: "items ≥", maxItems: "items ≤",
  minLength: "length ≥", maxLength: "length ≤", pattern: "matches", default: "default",
};
// Routes that generate need more than their required fields say.
const EXAMPLES = {
  messages: [{ role: "user", content: "What is a mixture of experts?" }], prompt: "A mixture of experts is",
  input: "What is a mixture of experts?", tokens: [5, 6, 7], max_tokens: 32, max_output_tokens: 32,
};
let schemas = {};

const nameOf = (schema) => schema.$ref.split("/").at(-1);
const choicesOf = (schema) => schema.anyOf ?? schema.oneOf;

// Beyond 2^53 a number has lost its last digits, and the bounds there are powers of two.
function spelled(value) {
  const power = Math.log2(Math.abs(value));
  return typeof value === "number" && power > 53 ? `${value < 0 ? "-" : ""}2^${Math.round(power)}` : JSON.stringify(value);
}

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema);
  if (choicesOf(schema)) return choicesOf(schema).map(typeOf).join(" | ");
  const values = schema.enum ?? ("const" in schema ? [schema.const] : null);
  const plain = schema.type === "array" ? `[${typeOf(schema.items ?? {})}]` : (schema.type ?? "any");
  const limits = Object.entries(LIMITS).filter(([key]) => (schema[key] ?? null) !== null);
  const told = limits.map(([key, word]) => `${word} ${spelled(schema[key])}`).join(", ");
  return (values?.map((value) => JSON.stringify(value)).join(" | ") ?? plain) + (told && ` (${told})`);
}

function namesIn(schema) {
  if (schema.$ref) return [nameOf(schema)];
  const inner = choicesOf(schema) ?? [schema.items, schema.additionalProperties];
  return [...new Set(inner.filter((own) => own instanceof Object).flatMap(namesIn))];
}

// Filled when it is opened, since a schema may contain itself.
function folded(summary, content) {
  const details = element("details", "", element("summary", "", ...summary));
  details.addEventListener("toggle", () => details.append(...content()), { once: true });
  return details;
}

function fieldsOf(name) {
  const { properties, required = [] } = schemas[name];
  if (!properties) return element("ul", "", element("li", "", typeOf(schemas[name])));
  const fields = Object.entries(properties).sort(([a], [b]) => required.includes(b) - required.includes(a));
  return element("ul", "", ...fields.map(([field, schema]) => {
    const about = [typeOf(schema), required.includes(field) && "required", schema.description].filter(Boolean);
    const inner = namesIn(schema).map((own) => element("li", "", folded([own], () => [fieldsOf(own)])));
    return element("li", "", element("code", "", field), " ", element("small", "", about.join(" · ")), element("ul", "", ...inner));
  }));
}

function exampleOf(name) {
  const fields = Object.keys(EXAMPLES).filter((field) => field in schemas[name].properties);
  const alone = fields.filter((field) => field !== "prompt" || !fields.includes("messages"));
  return JSON.stringify(Object.fromEntries(alone.map((field) => [field, EXAMPLES[field]])), null, 2);
}

function trial(method, path, bodyName) {
  const names = [...path.matchAll(/{(\w+)}/g)].map(([, name]) => name);
  const inputs = names.map(() => Object.assign(element("input", ""), { required: true }));
  const body = bodyName && Object.assign(element("textarea", ""), { rows: 10, value: exampleOf(bodyName), ariaLabel: "Body" });
  const answer = Object.assign(element("pre", ""), { tabIndex: 0, hidden: true });
  const labels = names.map((name, index) => element("label", "", `${name} `, inputs[index]));
  const button = element("button", "", "Send");
  const form = element("form", "", ...labels, body ?? "", button, answer);
  let running;
  form.onsubmit = async (event) => {
    event.preventDefault();
    running?.abort();
    const { signal } = (running = new AbortController());
    Object.assign(answer, { hidden: false, textContent: "…" });
    const filled = path.slice(1).replace(/{(\w+)}/g, (_, name) => encodeURIComponent(inputs[names.indexOf(name)].value));
    try {
      const response = await call(filled, { method, body: body?.value, signal });
      answer.textContent = `${response.status}\n`;
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let piece; !(piece = await reader.read()).done; ) answer.append(piece.value);
    } catch (error) {
      if (!signal.aborted) answer.append(element("span", "error", error.message));
    }
  };
  return form;
}

function route(method, path, { requestBody, responses, description = "" }) {
  const bodyName = requestBody && nameOf(requestBody.content["application/json"].schema);
  const statuses = Object.entries(responses).map(([status, own]) => element("li", "", `${status} ${own.description}`));
  return element("section", "", folded([element("h2", "", `${method} ${path}`)], () => [
    element("p", "", description),
    ...(bodyName ? [element("h3", "", "Body"), fieldsOf(bodyName)] : []),
    element("h3", "", "Answers"), element("ul", "", ...statuses),
    element("h3", "", "Try it"), trial(method, path, bodyName),
  ]));
}

$("key").value = sessionStorage.getItem("afmesh-key") ?? "";
$("key").oninput = () => keepKey($("key").value);
try {
  const response = await call("openapi.json");
  if (!response.ok) throw new Error(`the router answered ${response.status}`);
  const { info, paths, components } = await response.json();
  [schemas, $("version").textContent] = [components.schemas, info.version];
  $("routes").replaceChildren(...Object.entries(paths).flatMap(([path, operations]) =>
    Object.entries(operations).map(([method, operation]) => route(method.toUpperCase(), path, operation))));
} catch (error) {
  $("failure").textContent = `The description could not be read: ${error.message}`;
}
