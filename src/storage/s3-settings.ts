import { readFileSync } from 'node:fs'
import { BerthError, messageOf } from '../common/errors.ts'

export interface S3Settings {
  /** As the operator wrote it: s3://BUCKET[/PREFIX]. */
  name: string
  /** The bucket's address. It and the prefix, unless empty, end in a slash. */
  url: string
  prefix: string
  region: string
  credentials: { accessKeyId: string; secretAccessKey: string; sessionToken?: string }
  /** The CAs to trust instead of the usual ones. */
  ca?: string
}

const STORE = /^s3:\/\/([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])((?:\/[\w-][\w.-]*)*)\/?$/

function refuse(message: string): never {
  throw new BerthError('invalid_argument', message)
}

function bucketUrl(bucket: string, region: string, env: NodeJS.ProcessEnv): string {
  const variable = ['AWS_ENDPOINT_URL_S3', 'AWS_ENDPOINT_URL'].find((name) => env[name])
  if (!variable) {
    // AWS's certificates do not cover a bucket's name that has dots.
    const host = `s3.${region}.amazonaws.com`
    return bucket.includes('.') ? `https://${host}/${bucket}/` : `https://${bucket}.${host}/`
  }
  const endpoint = env[variable] ?? ''
  if (!/^https?:\/\/[^\s@?#]+$/.test(endpoint) || !URL.canParse(endpoint))
    refuse(`${variable} must be like https://s3.example.com`)
  return `${endpoint.replace(/\/+$/, '')}/${bucket}/`
}

function readBundle(path: string): string {
  try {
    return readFileSync(path, 'utf8')
  } catch (error) {
    refuse(`cannot read AWS_CA_BUNDLE: ${messageOf(error)}`)
  }
}

/** Credentials come from these variables alone. No file or metadata service is asked. */
export function s3Settings(name: string, env: NodeJS.ProcessEnv): S3Settings {
  const [, bucket = '', path = ''] =
    STORE.exec(name) ?? refuse('--store must be like s3://BUCKET or s3://BUCKET/PREFIX')
  const required = (variable: string) =>
    env[variable]?.trim() || refuse(`the store ${name} needs ${variable} to be set`)
  const region = env.AWS_REGION || env.AWS_DEFAULT_REGION || 'us-east-1'
  if (!/^[\w-]+$/.test(region)) refuse('AWS_REGION must be like us-east-1')
  return {
    name,
    url: bucketUrl(bucket, region, env),
    prefix: path && `${path.slice(1)}/`,
    region,
    credentials: {
      accessKeyId: required('AWS_ACCESS_KEY_ID'),
      secretAccessKey: required('AWS_SECRET_ACCESS_KEY'),
      sessionToken: env.AWS_SESSION_TOKEN?.trim() || undefined,
    },
    ca: env.AWS_CA_BUNDLE ? readBundle(env.AWS_CA_BUNDLE) : undefined,
  }
}
