// TensorBoard's side of the frame: its theme, its reload button and its URL.

const PREFIX = "p.kerasdebug.";

/** Calls back with true in dark mode and false in light mode, now and at each change. */
export function watchTheme(onTheme) {
  const {body} = parent.document;
  const report = () => onTheme(body.classList.contains("dark-mode"));
  new MutationObserver(report).observe(body, {attributeFilter: ["class"]});
  report();
}

export function watchReload(onReload) {
  const {port1, port2} = new MessageChannel();
  port1.onmessage = ({data}) => {
    const {type, id, isReply} = JSON.parse(data);
    if (isReply) return;
    port1.postMessage(JSON.stringify({type, id, payload: null, error: null, isReply: true}));
    if (type === "experimental.DataReloaded") onReload();
  };
  parent.postMessage("experimental.bootstrap", location.origin, [port2]);
}

/** Whether anyone can see the tab. TensorBoard hides the frame of one that is not chosen. */
export function isVisible() {
  return !document.hidden && (frameElement?.offsetWidth ?? 1) > 0;
}

/** Reads our fields from the URL: `#kerasdebug&p.kerasdebug.step=17`, or plain `&step=17`. */
export function readLink(keys) {
  // TensorBoard drops query parameters that it doesn't know, so look at the address as loaded.
  const loaded = parent.performance.getEntriesByType("navigation")[0]?.name ?? parent.location.href;
  const [hash, search] = [parent.location.hash, new URL(loaded).search].map(parameters);
  const find = (key) => hash.get(PREFIX + key) ?? hash.get(key) ?? search.get(key);
  return Object.fromEntries(keys.map((key) => [key, find(key)]));
}

export function writeLink(fields) {
  const ours = new Set(Object.keys(fields).flatMap((key) => [key, PREFIX + key]));
  const [tab, ...others] = parent.location.hash.slice(1).split("&");
  const parts = [tab || "kerasdebug", ...others.filter((part) => !ours.has(part.split("=")[0]))];
  for (const [key, value] of Object.entries(fields)) {
    if (value !== null) parts.push(`${PREFIX}${key}=${encodeURIComponent(value)}`);
  }
  const url = new URL(parent.location.href);
  url.hash = parts.join("&");
  if (url.href !== parent.location.href) parent.history.replaceState(parent.history.state, "", url);
}

export function watchLink(onChange) {
  parent.addEventListener("hashchange", () => isVisible() && onChange());
}

function parameters(text) {
  // A target's name holds "+", which must not turn into a space.
  return new URLSearchParams(text.slice(1).replaceAll("+", "%2B"));
}
