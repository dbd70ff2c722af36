"use strict";
// Names come from models' files, so they only ever become text nodes.

const WINDOW_POLLS = 5, FAULT_SECONDS = 900, LONGEST_EXAMPLE = 4096, LONGEST_REPLY = 20000;
const TITLES = {
  rms: "Root mean square", mean: "Mean", mean_abs: "Mean absolute value", min: "Minimum",
  max: "Maximum", zero_ratio: "Share of zeros", drift: "Drift",
};
const $ = id => document.getElementById(id);
const polls = [], rows = new Map();
let key = "", chosen = null, details = null, latestPoll = 0, timer;

function element(tag, attributes = {}, ...children) {
  const made = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const idOf = model => `${model.version}/${model.name}`;
const short = x => x && (Math.abs(x) >= 1e5 || Math.abs(x) < 1e-3)
  ? Number(x.toPrecision(3)).toExponential() : String(Number(x.toPrecision(3)));
const duration = s => s < 1 ? `${short(s * 1e3)} ms` : `${short(s)} s`;
const ago = s => `${s < 120 ? `${Math.round(s)} s` : `${Math.round(s / 60)} min`} ago`;

function call(path, options = {}) {
  // A header holds bytes, and the server reads them as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  return fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${bytes}` } : {} });
}

async function poll() {
  clearTimeout(timer);
  const mine = ++latestPoll;
  const query = new URLSearchParams(chosen ? { model: chosen.name, version: chosen.version } : {});
  const response = await call(`status?${query}`).catch(() => null);
  const status = response?.ok ? await response.json().catch(() => null) : null;
  if (mine !== latestPoll) return;
  const locked = response?.status === 401;
  $("login").hidden = !locked;
  $("refused").hidden = !key;
  $("offline").hidden = locked || Boolean(status);
  document.querySelector("main").hidden = locked;
  if (locked) return;
  timer = setTimeout(poll, 1000);
  if (status) show(status);
}

function show(status) {
  polls.push(status);
  polls.splice(0, polls.length - WINDOW_POLLS);
  $("version").textContent = status.version;
  showModels(status);
  const ready = status.models.filter(model => model.state === "READY");
  if (ready.length && !ready.some(model => chosen && idOf(model) === idOf(chosen))) {
    return choose(ready[0]);
  }
  if (status.details && !details) $("request").value = example(status.details.inputs);
  details = status.details;
  $("layers").hidden = $("try").hidden = !details;
  if (details) showLayers();
}

function choose(model) {
  chosen = model;
  details = null;
  $("reply").textContent = "";
  poll();
}

// Rows are kept from poll to poll, so that a click or the keyboard's focus is not lost.
function showModels(status) {
  const ids = status.models.map(idOf);
  if (JSON.stringify(ids) !== JSON.stringify([...rows.keys()])) {
    rows.clear();
    for (const model of status.models) {
      const row = element("tr", {}, element("td", {}, element("button", {}, model.name)));
      for (let i = 1; i < 9; i++) row.append(element("td", i > 3 ? { class: "number" } : {}));
      row.onclick = () => choose(model);
      rows.set(idOf(model), row);
    }
    $("models").replaceChildren(...rows.values());
  }
  for (const model of status.models) {
    const row = rows.get(idOf(model)), state = model.state.toLowerCase();
    const mood = state === "unavailable" ? "bad" : model.reason ? "warn" : "good";
    const reason = model.reason === state ? "" : model.reason;
    const badge = element("div", {}, element("span", { class: `badge ${mood}` }, state),
      element("span", { class: "quiet" }, reason));
    const cells = [model.version, badge, model.device, ...traffic(model, status),
      model.requests?.toLocaleString(), model.errors?.toLocaleString()];
    cells.forEach((cell, i) => row.cells[i + 1].replaceChildren(cell ?? "–"));
    row.setAttribute("aria-current", Boolean(chosen) && idOf(chosen) === idOf(model));
  }
}

// The rate, the median and the 99th percentile over the last few polls.
function traffic(model, status) {
  const old = polls[0].models.find(each => idOf(each) === idOf(model));
  if (!(model.requests >= old?.requests && status.time > polls[0].time)) return [null, null, null];
  const counts = model.latency_counts.map((count, i) => count - old.latency_counts[i]);
  const rate = (model.requests - old.requests) / (status.time - polls[0].time);
  const quantile = share => {
    const bounds = [0, ...status.latency_bounds];
    let rank = share * counts.reduce((a, b) => a + b);
    for (const [i, count] of counts.entries()) {
      if (count > 0 && rank <= count) {
        return duration(bounds[i] + ((bounds[i + 1] ?? bounds[i]) - bounds[i]) * rank / count);
      }
      rank -= count;
    }
    return null;
  };
  return [Number(rate.toPrecision(3)).toLocaleString(), quantile(0.5), quantile(0.99)];
}

function showLayers() {
  const monitor = details.monitor, tensors = monitor?.tensors ?? [], menu = $("statistic");
  const fault = monitor?.fault?.age < FAULT_SECONDS ? monitor.fault : null;
  $("chosen").textContent = chosen.name;
  $("sampled").textContent = !monitor ? "Monitoring is off"
    : monitor.samples ? `Sample ${monitor.samples.toLocaleString()}, taken ${ago(monitor.age)}`
    : "Waiting for a request";
  $("fault").hidden = !fault;
  if (fault) $("fault").textContent = `NaN or infinity began in ${fault.tensor}, ${ago(fault.age)}`;
  const names = [...new Set(tensors.flatMap(tensor => Object.keys(tensor.statistics)))];
  if (String(names) !== String([...menu.options].map(option => option.value))) {
    const before = menu.value;
    menu.replaceChildren(...names.map(name => new Option(TITLES[name] ?? name, name)));
    if (names.includes(before)) menu.value = before;
  }
  menu.hidden = !names.length;
  $("plot").parentElement.hidden = !tensors.length;
  const columns = [...tensors];
  if (fault && !tensors.some(tensor => tensor.name === fault.tensor)) {
    columns.splice(fault.position, 0, { name: fault.tensor, statistics: {} });
  }
  plot(columns, menu.value, fault?.tensor);
}

// The height of a value from 0 to 1, and round values to mark. Logarithmic if they lie far apart.
function scale(values) {
  const low = Math.min(0, ...values), high = Math.max(0, ...values) || (low ? 0 : 1);
  const least = Math.min(...values.filter(value => value > 0));
  const steps = (from, to, step) =>
    Array.from({ length: Math.round((to - from) / step) + 1 }, (_, i) => from + i * step);
  if (low === 0 && high / least > 200) {
    const from = Math.ceil(Math.log10(least)) - 1, decades = Math.ceil(Math.log10(high)) - from;
    const step = Math.ceil(decades / 5), span = Math.ceil(decades / step) * step;
    const height = value => value > 0 ? (Math.log10(value) - from) / span : 0;
    return [height, steps(from, from + span, step).map(power => 10 ** power)];
  }
  const rough = high / 4 - low / 4, unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find(factor => factor * unit >= rough);
  const from = Math.floor(low / step), to = Math.ceil(high / step);
  return [value => (value / step - from) / (to - from), steps(from, to, 1).map(i => i * step)];
}

function plot(columns, statistic, faulty) {
  const svg = $("plot"), top = 20, tall = 170, left = 64, floor = top + tall;
  const width = Math.max(svg.parentElement.clientWidth, left + 15 * columns.length);
  const pitch = (width - left) / columns.length, thick = Math.min(pitch * 0.7, 44);
  const values = columns.map(column => column.statistics[statistic]);
  const [height, marks] = scale(values.filter(Number.isFinite));
  const y = value => floor - tall * height(value);
  const label = name => name.replace(/(?<=.)(_fwd)?_output$/, "").replace(/^.{2,}(.{19})$/s, "…$1");
  const longest = Math.max(0, ...columns.map(column => label(column.name).length));
  const grid = marks.flatMap(mark => [
    element("svg:line", { x1: left, x2: width, y1: y(mark), y2: y(mark) }),
    element("svg:text", { x: left - 8, y: y(mark) }, short(mark)),
  ]);
  const bars = columns.map(({ name, nonfinite, statistics }, i) => {
    const x = left + pitch * (i + 0.5), value = values[i], known = Number.isFinite(value);
    const mood = name === faulty ? "faulty" : statistics.drift > 1 ? "drifted" : "";
    const notes = [name, ...Object.entries(statistics).map(([each, number]) =>
      `${TITLES[each] ?? each}: ${number === null ? "not finite" : short(number)}`)];
    if (nonfinite) notes.push(`NaN or infinite values so far: ${nonfinite.toLocaleString()}`);
    const bar = element("svg:g", { class: mood },
      element("svg:text", { transform: `translate(${x} ${floor + 8}) rotate(-55)` }, label(name)),
      element("svg:title", {}, notes.join("\n")));
    if (known) {
      bar.append(element("svg:rect", { x: x - thick / 2, y: Math.min(y(value), y(0)), rx: 2,
        width: thick, height: Math.max(1, Math.abs(y(value) - y(0))) }));
    }
    if (nonfinite && !Object.keys(statistics).length) {
      bar.append(element("svg:rect", { class: "lost", x: x - thick / 2, y: top, rx: 2,
        width: thick, height: tall }));
    }
    if (name === faulty) bar.append(element("svg:line", { x1: x, x2: x, y1: top - 8, y2: floor }));
    return bar;
  });
  svg.setAttribute("width", width);
  svg.setAttribute("height", floor + 20 + 5.5 * longest);
  svg.replaceChildren(...grid, ...bars);
}

function example(inputs) {
  const tensors = inputs.map(input => {
    const size = input.shape.reduce((a, b) => a * b, 1);
    const blank = { BOOL: false, BYTES: "" }[input.datatype] ?? 0;
    return JSON.stringify({ ...input, data: size > LONGEST_EXAMPLE ? [] : Array(size).fill(blank) });
  });
  return `{"inputs": [\n  ${tensors.join(",\n  ")}\n]}`;
}

async function send(path, body) {
  const started = performance.now();
  try {
    const response = await call(path, { method: "POST", body }), text = await response.text();
    const took = duration((performance.now() - started) / 1e3);
    const shown = text.length > LONGEST_REPLY ? `${text.slice(0, LONGEST_REPLY)}…` : text;
    $("reply").textContent = `${response.status} in ${took}\n${shown}`;
  } catch (error) {
    $("reply").textContent = error.message;
  }
}

const modelPath = () => encodeURIComponent(chosen.name);
$("send").onclick = () =>
  send(`v2/models/${modelPath()}/versions/${chosen.version}/infer`, $("request").value);
$("image").onchange = async ({ target }) => {
  if (target.files.length) await send(`predictions/${modelPath()}`, target.files[0]);
  target.value = "";
};
$("statistic").onchange = showLayers;
$("login").onsubmit = event => {
  event.preventDefault();
  key = $("key").value.trim();
  poll();
};
poll();
