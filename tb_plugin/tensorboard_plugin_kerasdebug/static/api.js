// Talks to the plugin's routes. URLs are relative, so that they survive --path_prefix.

const ARRAYS = {uint8: Uint8Array, float32: Float32Array, float64: Float64Array};

export function address(route, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return `./${route}?${new URLSearchParams(given)}`;
}

/** Fetches a packet, as packet.py writes it. */
export async function request(url) {
  const response = await fetch(url).catch(() => {
    throw new Error("TensorBoard does not answer. This page shows what it last sent.");
  });
  if (!response.ok) throw new Error((await response.text()).slice(0, 500));
  const buffer = await response.arrayBuffer();
  const length = new DataView(buffer).getUint32(0, true);
  const text = new TextDecoder().decode(new Uint8Array(buffer, 4, length));
  return JSON.parse(text, (key, value) => {
    if (value?.$number) return Number(value.$number);
    if (value?.$array)
      return new ARRAYS[value.$array](buffer, 4 + length + value.start, value.length);
    return value;
  });
}

/**
 * Follows one URL that keeps changing. One request runs at a time, so a burst of changes costs
 * two, and the last answer stays on screen until the next has come.
 */
export class Resource {
  data = null;
  error = "";
  #query = null;
  #wanted = null;
  #loaded = null;
  #busy = false;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get pending() {
    return this.#wanted !== this.#loaded;
  }

  /** Gives the latest answer. Its `query` is the one that it answers, which may be an older one. */
  follow(route, query) {
    this.#query = query;
    this.#wanted = address(route, query);
    if (this.pending && !this.#busy) this.#load();
    return this.data;
  }

  retry() {
    if (this.error) this.#loaded = null;
  }

  async #load() {
    const [url, query] = [this.#wanted, this.#query];
    this.#busy = true;
    try {
      this.data = {...(await request(url)), query};
      this.error = "";
    } catch (error) {
      this.error = error.message;
    }
    this.#loaded = url;
    this.#busy = false;
    this.#onChange();
  }
}
