/** Up to `length` bytes of a body, after the first `skip`. The rest is never read: a sandbox can send any amount. */
export async function partOfBody(response: Response, length: number, skip = 0): Promise<Uint8Array> {
  const part = new Uint8Array(length)
  const reader = response.body?.getReader()
  let at = -skip
  while (reader && at < length) {
    const { done, value } = await reader.read()
    if (done) return part.subarray(0, Math.max(0, at))
    part.set(value.subarray(Math.max(0, -at), length - at), Math.max(0, at))
    at += value.length
  }
  await reader?.cancel()
  return part.subarray(0, Math.max(0, at))
}
