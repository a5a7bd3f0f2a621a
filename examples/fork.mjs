// Prepares one sandbox, and then tries two things in copies of it. With Berth's variables set:
//   bin/bun examples/fork.mjs
import { Sandbox } from 'e2b'

const original = await Sandbox.create()
await original.files.write('words', 'pear\napple\nfig\n')

for (const command of ['sort -o words words', 'sed -i /apple/d words']) {
  const [copy] = await original.fork()
  await copy.commands.run(command)
  console.log(`${command}:`, (await copy.files.read('words')).trim().split('\n').join(' '))
  await copy.kill()
}

console.log('the original:', (await original.files.read('words')).trim().split('\n').join(' '))
await original.kill()
