# Lines that resemble errors, from tools without specific rules.

# rustc errors without an error code. Only the source location that follows identifies rustc.
- role: possible-error
  pattern: '^error: (?P<message>.*)'
  continuation: '^--> (?P<file>[^\s:]+):(?P<line>\d+)|^(?P<message>(?:Caused by|cause):.*)'
  kind-if-located: compile
  is-fatal: true
- role: possible-error
  is-fatal: true
  pattern: '^(?:Error|ERROR|FATAL|[Ff]atal error): +[^\d -]'
- role: possible-error
  pattern: '(?:^|[\s\[:])(?:ERROR|FATAL|[Ee]rror|[Ff]atal)(?:: +[^\d -]|\] |:\w+:)|^(?:ERROR|FATAL|FAILED|FAIL)\b|NCCL WARN |^Error response from daemon: |^!!! \w+: |^npm (?:ERR!|error) '
  literals: ['rror:', 'rror]', 'atal:', 'atal]', ERROR, FATAL, FAIL, NCCL WARN, 'from daemon', '!!! ', 'npm ERR', 'npm error']
- role: possible-error
  pattern: '^[\w./-]+: (?:.*(?:No such file or directory|Permission denied|did NOT match)$|(?:Error |cannot |failed to |invalid option|unrecognized option|FAILED$))'
