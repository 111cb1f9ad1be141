// Draws the charts. Names reach the page only through textContent or asText.
"use strict";

const byId = (id) => document.getElementById(id);
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
// Plotly reads a subset of HTML in its labels.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const elide = (text, width) => (text.length <= width ? text : "…" + text.slice(text.length - width + 1));
const CONFIG = { displayModeBar: false, responsive: true };

function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

function format(amount, unit) {
  if (!unit.startsWith("B")) return `${amount.toLocaleString("en")} ${unit}`;
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(amount / 0.9995) / 3)));
  const scaled = amount / 1000 ** power;
  return `${scaled.toFixed(power && scaled < 99.95 ? 1 : 0)} ${["", "k", "M", "G", "T"][power]}${unit}`;
}

function baseLayout() {
  return {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: theme("--ink"), family: "system-ui, sans-serif" },
    hoverlabel: { bgcolor: theme("--wash"), font: { color: theme("--ink") }, namelength: -1, align: "left" },
  };
}

// Its number must outlast the shortening: that is how a reader finds its card.
function findingName({ name, verdict }) {
  const [, number, rest] = name.match(/^(\d+\. )(.*)$/s);
  return `${number}${elide(rest, 34 - number.length)} (${verdict})`;
}

function drawTimeline(run, highest, longest) {
  const units = [["days", 86400], ["hours", 3600], ["minutes", 60], ["seconds", 1]];
  const [unit, length] = units.find(([, size]) => longest >= 3 * size) ?? units.at(-1);
  const x = run.seconds.map((seconds) => seconds / length);
  const palettes = {
    lost: ["#d9363e", "#f78f7e", "#9c1f3d", "#d6609c"],
    growing: ["#f08c00", "#e8c547", "#a8621b", "#c9a877"],
    null: ["#3d7fbf", "#59a89c", "#8db4dd", "#4c6a8a", "#9bcfb4", "#7d86c9", "#3f8a6b", "#7fc6d6"],
    other: ["#aab2bb"],
  };
  const trace = (name, y, axis, color, shown) => ({
    x, y, yaxis: axis, name: asText(elide(name, 44)), mode: "lines", line: { color, width: 1.5 },
    text: y.map((value) => format(value, shown)), hovertemplate: "%{text}",
  });
  const stacked = (axis, shown) => (layer) => {
    const color = palettes[layer.verdict].shift();
    palettes[layer.verdict].push(color);
    const name = layer.verdict && layer.verdict !== "other" ? findingName(layer) : layer.name;
    return { ...trace(name, layer.values, axis, color, shown), stackgroup: axis, fillcolor: color + "cc" };
  };
  const bytes = { tickformat: "~s", ticksuffix: "B" };
  const panels = [{ title: "Gained since the attach", share: 3, axis: bytes, traces: run.layers.map(stacked("y", "B")) }];
  if (highest) panels[0].axis = { ...bytes, range: [0, 1.05 * highest] };
  if (run.descriptors.length) {
    panels.push({ title: "Descriptors", share: 1, traces: run.descriptors.map(stacked("y2", "descriptors")) });
  }
  if (run.resident) {
    const line = trace("resident memory", run.resident, `y${panels.length + 1}`, theme("--ink"), "B");
    const range = [0.98 * Math.min(...run.resident), 1.02 * Math.max(...run.resident)]; // a few pages look flat
    panels.push({ title: "Resident", share: 1, axis: { ...bytes, range }, traces: [line] });
  }
  const shares = panels.reduce((sum, panel) => sum + panel.share, 0);
  const grid = { gridcolor: theme("--rule"), zerolinecolor: theme("--rule"), automargin: true };
  const layout = {
    ...baseLayout(), height: 60 + 95 * shares, hovermode: "x unified",
    margin: { l: 80, r: innerWidth < 800 ? 10 : 350, t: 10, b: 45 },
    showlegend: true, legend: { traceorder: "normal", ...(innerWidth < 800 && { orientation: "h", y: -0.2 }) },
    xaxis: { ...grid, anchor: "free", position: 0, hoverformat: ".1f", title: { text: `${unit} since the attach` } },
  };
  if (highest) layout.xaxis.range = [0, longest / length];
  let top = 1;
  panels.forEach((panel, index) => {
    const bottom = Math.max(0, top - panel.share / shares);
    const domain = [bottom + (index + 1 < panels.length ? 0.05 : 0), top];
    layout[`yaxis${index ? index + 1 : ""}`] = { ...grid, ...panel.axis, domain, title: { text: panel.title } };
    top = bottom;
  });
  if (run.title) byId("timelines").appendChild(document.createElement("h3")).textContent = run.title;
  const chart = byId("timelines").appendChild(document.createElement("div"));
  return Plotly.newPlot(chart, panels.flatMap((panel) => panel.traces), layout, CONFIG);
}

function drawTreemap(boxes) {
  const colours = { group: "#e4eaf1", held: "#c5d5e6", growing: "#ffd08a", lost: "#ffa8a0" };
  const lines = (texts, width) => texts.map((text) => asText(elide(text, width))).join("<br>");
  const trace = {
    type: "treemap", branchvalues: "total", tiling: { pad: 2 }, pathbar: { visible: false },
    ids: boxes.map((_, id) => `owner${id}`),
    parents: boxes.map(({ parent }) => (parent === null ? "" : `owner${parent}`)),
    values: boxes.map(({ bytes }) => bytes),
    labels: boxes.map(({ name }) => lines([name], 32)),
    text: boxes.map(({ figures }) => lines(figures, 48)), textinfo: "label+text",
    hovertext: boxes.map(({ name, figures, facts }) => lines([name, ...figures, ...facts], 110)), hoverinfo: "text",
    marker: { colors: boxes.map(({ tone }) => colours[tone]), line: { color: theme("--paper"), width: 1 } },
    textfont: { size: 13, color: "#1c2127" },
  };
  const layout = { ...baseLayout(), height: 420, margin: { l: 0, r: 0, t: 0, b: 0 } };
  return Plotly.newPlot("treemap", [trace], layout, CONFIG);
}

class Flame {
  static ROW = 21;
  static CHARACTER = 7.4;
  static MOST_DRAWN = 2500;

  constructor({ runs, measures, labels, boxes }) {
    Object.assign(this, { runs, measures, root: 0 });
    this.boxes = boxes.map(([parent, label, gravity, ...own], id) => {
      const [name, module] = labels[label];
      return { id, parent, name, module, gravity, totals: own, children: [] };
    });
    for (const box of this.boxes.slice(1).reverse()) {
      const parent = this.boxes[box.parent];
      box.totals.forEach((amount, column) => (parent.totals[column] += amount));
      parent.gravity = Math.max(parent.gravity, box.gravity);
      parent.children.push(box);
    }
  }

  amounts(box, measure = byId("measure").value) {
    return Array.from({ length: this.runs }, (_, run) => box.totals[run * this.measures.length + Number(measure)]);
  }

  size(box, measure) {
    return this.amounts(box, measure).reduce((sum, amount) => sum + amount);
  }

  // What passes through a match, counted once, whether or not it is wide enough to be drawn.
  search() {
    const wanted = byId("search").value.toLowerCase();
    let matched = 0;
    for (const box of this.boxes) {
      const under = box.id > 0 && this.boxes[box.parent].within;
      box.matches = wanted !== "" && box.id > 0 && `${box.name} ${box.module}`.toLowerCase().includes(wanted);
      box.within = under || box.matches;
      if (box.matches && !under) matched += this.size(box);
    }
    const share = (100 * matched) / this.size(this.boxes[0]);
    const words = !matched ? "no match" : share < 0.1 ? "under 0.1% matches" : `${share.toFixed(1)}% matches`;
    byId("matched").textContent = wanted ? words : "";
  }

  // The zoomed box with its callers, and what is wide enough to see below it.
  visible(pixels) {
    const root = this.boxes[this.root];
    const whole = this.size(root);
    const shown = [];
    for (let box = root; box; box = this.boxes[box.parent]) shown.unshift({ box, share: whole });
    shown.forEach((entry, depth) => (entry.depth = depth));
    for (let least = whole / pixels; ; least *= 2) {
      const all = [...shown];
      for (let index = shown.length - 1; index < all.length; index++) {
        for (const box of all[index].box.children) {
          const share = this.size(box);
          if (share >= least) all.push({ box, share, depth: all[index].depth + 1 });
        }
      }
      if (all.length - shown.length <= Flame.MOST_DRAWN) return all;
    }
  }

  colour(box) {
    if (box.matches) return "#e599f7";
    if (this.runs === 1) return ["#c5d5e6", "#ffd08a", "#ffa8a0"][box.gravity];
    const [before, after] = this.amounts(box);
    const change = (after - before) / (after + before);
    return `hsl(${change > 0 ? 4 : 208} ${Math.abs(change) * 100}% ${86 - Math.abs(change) * 8}%)`;
  }

  hover(box) {
    const { unit } = this.measures[byId("measure").value];
    const amounts = this.amounts(box).map((amount) => format(amount, unit));
    const share = ((100 * this.size(box)) / this.size(this.boxes[0])).toFixed(1);
    const figures = this.runs === 1 ? `${amounts[0]} (${share}%)` : `old ${amounts[0]}, new ${amounts[1]}`;
    return [elide(box.name, 110), box.module, figures].filter(Boolean).map(asText).join("<br>");
  }

  draw() {
    this.search();
    const pixels = byId("flame").clientWidth || 1000;
    const shown = this.visible(pixels);
    const label = ({ box, share }) => {
      const room = Math.floor(((pixels * share) / shown[0].share - 10) / Flame.CHARACTER);
      return room < 4 ? " " : asText(elide(box.name, room));
    };
    const trace = {
      type: "icicle", branchvalues: "total", tiling: { orientation: "v", pad: 0 }, pathbar: { visible: false },
      ids: shown.map(({ box }) => `box${box.id}`),
      parents: shown.map(({ box }) => (box.id ? `box${box.parent}` : "")),
      values: shown.map(({ share }) => share),
      labels: shown.map(label),
      customdata: shown.map(({ box }) => box.id),
      hovertext: shown.map(({ box }) => this.hover(box)), hoverinfo: "text",
      marker: { colors: shown.map(({ box }) => this.colour(box)), line: { color: theme("--paper"), width: 1 } },
      leaf: { opacity: 1 }, textposition: "middle left",
      textfont: { size: 12, color: "#1c2127", family: "ui-monospace, monospace" },
    };
    const height = Flame.ROW * (shown.at(-1).depth + 1);
    byId("flame").style.height = `${height}px`;
    return Plotly.react("flame", [trace], { ...baseLayout(), height, margin: { l: 0, r: 0, t: 0, b: 0 } }, CONFIG);
  }

  zoom(id) {
    this.root = id;
    return this.draw();
  }

  async start() {
    this.measures.forEach(({ name }, index) => {
      if (this.size(this.boxes[0], index)) byId("measure").add(new Option(name, index));
    });
    const colours = this.runs === 1
      ? "Red leads to a lost site, orange to a growing one."
      : "A box is as wide as both runs together: red has more in the new run, blue in the old.";
    const empty = !byId("measure").length;
    byId("flame-note").textContent = empty ? "No site holds anything." : `Callers are above. Click to zoom. ${colours}`;
    if (empty) return;
    await this.draw();
    byId("flame").on("plotly_icicleclick", ({ points }) => {
      this.zoom(points[0].customdata);
      return false; // Plotly's own zoom would not bring in the boxes that were too narrow to draw
    });
    byId("measure").onchange = byId("reset").onclick = () => this.zoom(0);
    byId("search").oninput = onresize = () => this.draw();
  }
}

async function main() {
  document.head.appendChild(document.createElement("script")).text = await unpack("chart-library");
  const { timelines, flame, treemap } = JSON.parse(await unpack("chart-data"));
  const peaks = timelines.flatMap((run) =>
    run.seconds.map((_, point) => run.layers.reduce((sum, layer) => sum + layer.values[point], 0)));
  const longest = Math.max(...timelines.map((run) => run.seconds.at(-1)));
  // Two runs share their scales, or a fixed leak would look as steep as before.
  for (const run of timelines) await drawTimeline(run, timelines.length > 1 && Math.max(...peaks), longest);
  if (treemap) await drawTreemap(treemap);
  await new Flame(flame).start();
  byId("no-charts").remove();
}

main();
