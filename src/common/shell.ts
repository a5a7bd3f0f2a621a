/** One word for a POSIX shell, whatever it holds. */
export const shellQuote = (word: string) => (/^[\w=:/.-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`)
