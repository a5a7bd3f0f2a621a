import { GATHER_TOOLS, SUDO_SCRIPT, TOOL_PACKAGES } from './build-tools.ts'
import { bootstrap, DEBIAN_SUITE } from './debian.ts'
import { packImage } from './image.ts'

const PACKAGES = [
  ...['python3', 'python3-pip', 'python3-venv', 'python-is-python3', 'git', 'curl', 'ca-certificates'],
  ...['procps', 'less', 'unzip', 'xz-utils', 'netbase'],
  ...TOOL_PACKAGES,
]

/** Runs inside the new root. */
const CUSTOMIZE = String.raw`set -eu
useradd --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user
chmod 755 /home/user
echo berth >/etc/hostname
printf '127.0.0.1 localhost berth\n::1 localhost\n' >/etc/hosts
: >/etc/resolv.conf

# A sandbox is its user's own environment, so pip may install into it.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED

# Every command is a login shell. Debian's profile forks twice, and replaces the PATH that the caller chose.
cat >/etc/profile <<'PROFILE'
case $- in *i*) [ -n "$BASH" ] && . /etc/bash.bashrc ;; esac
for script in /etc/profile.d/*.sh; do
  [ -r "$script" ] && . "$script"
done
unset script
PROFILE

# The agent's sudo stays in place even if a package pulls in Debian's, which is set-uid and would not work.
dpkg-divert --quiet --local --no-rename --add /usr/bin/sudo
printf %s '${SUDO_SCRIPT}' >/usr/bin/sudo
chmod 755 /usr/bin/sudo
${GATHER_TOOLS}`

const OPTIONS = [
  '--variant=minbase',
  `--include=${PACKAGES.join()}`,
  '--dpkgopt=path-exclude=/usr/share/man/*',
  '--dpkgopt=path-exclude=/usr/share/locale/*/*',
  `--customize-hook=chroot "$1" sh <<'END'\n${CUSTOMIZE}END`,
]

/** The image is built again when this changes. */
export const BASE_RECIPE = [DEBIAN_SUITE, ...OPTIONS].join('\n')

export async function buildBaseImage(root: string, folder: string, onStep: (step: string) => void): Promise<void> {
  await bootstrap(root, OPTIONS, onStep)
  onStep('packing the image')
  await packImage(root, folder)
}
