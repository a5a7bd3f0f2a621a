import { expect, test } from 'bun:test'
import { existsSync, readFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { scripts } from '../../package.json'

const ROOT = join(import.meta.dir, '../..')
const pages = ['*.md', 'docs/*.md'].flatMap((pattern) => [...new Bun.Glob(pattern).scanSync(ROOT)])

const read = (page: string) => readFileSync(join(ROOT, page), 'utf8')
const prose = (page: string) => read(page).replaceAll(/^```.*?^```/gms, '')
const captures = (text: string, pattern: RegExp) => [...text.matchAll(pattern)].map(([, found = '']) => found)
const linksIn = (page: string) => captures(prose(page), /\]\((?!https?:)([^)]+)\)/g)

const anchorOf = (heading: string) =>
  heading
    .toLowerCase()
    .replaceAll(/[^\w -]/g, '')
    .replaceAll(' ', '-')

function resolves(page: string, link: string): boolean {
  const [path, anchor] = link.split('#')
  const target = path ? join(dirname(page), path) : page
  if (!existsSync(join(ROOT, target))) return false
  const headings = () => captures(prose(target), /^#+ (.*)/gm)
  return !anchor || headings().map(anchorOf).includes(anchor)
}

/** What `faults` finds on each page, by page. */
const onAnyPage = (faults: (page: string) => string[]) =>
  pages.flatMap((page) => faults(page).map((fault) => `${page}: ${fault}`))

test('every relative link and anchor resolves', () => {
  expect(onAnyPage((page) => linksIn(page).filter((link) => !resolves(page, link)))).toEqual([])
})

test('every source path and npm script that a page names exists', () => {
  const paths = (page: string) => captures(read(page), /`((?:src|test|web|deploy|examples|bench|scripts)\/[\w./-]+)`/g)
  expect(onAnyPage((page) => paths(page).filter((path) => !existsSync(join(ROOT, path))))).toEqual([])
  expect(onAnyPage((page) => captures(read(page), /npm run ([\w:]+)/g).filter((name) => !(name in scripts)))).toEqual(
    [],
  )
})

test('the index lists every page', () => {
  const listed = ['README.md', ...linksIn('docs/README.md')].map((link) => join('docs', link))
  expect(pages.filter((page) => page.startsWith('docs/') && !listed.includes(page))).toEqual([])
})
