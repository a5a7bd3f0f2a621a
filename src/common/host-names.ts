/** A URL has an IPv6 address in brackets, and a socket takes it bare. */
export const unbracketed = (host: string) => host.replace(/^\[(.*)\]$/, '$1')

export const isHostAndPort = (text: string) => /^[\w.:[\]-]+:\d+$/.test(text) && URL.canParse(`tcp://${text}`)
