# Test runners.

# pytest
- role: suppressed-section
  pattern: '^==== *=* (?:XFAILURES|XPASSES|PASSES|RERUNS|warnings summary.*|rerun test summary info|slowest (?:\d+ )?(?:test )?durations) =+$'
- role: propagated-failure
  kind: test
  ends-suppression: true
  pattern: '^=* ?(?P<message>(?:\d+ failed|(?:\d+ \w+, )*\d+ error)s?(?:, \d+ \w+(?: \w+)?)* in \d[\d.]*(?:s| seconds))'
- role: tool-passed
  ends-suppression: true
  pattern: '^=* ?\d+ (?:passed|skipped|xfailed|xpassed)(?:, \d+ \w+(?: \w+)?)* in \d[\d.]*(?:s| seconds)'
- role: unexplained-failure
  kind: test
  pattern: '^=* ?(?P<message>no tests ran in \d[\d.]*s)'
- role: unexplained-failure
  pattern: '^!+ (?P<message>KeyboardInterrupt) !+$'
- role: error
  kind: test
  pattern: '^!+ _pytest\.outcomes\.(?P<message>Exit: .*?) !+$'
- role: section
  pattern: '^====+ (?:FAILURES|ERRORS|short test summary info|test session starts) =+$|^-- Docs: https://docs\.pytest\.org'
- role: failure-header
  kind: test
  has-source-listing: true
  pattern: '^_____* (?P<message>(?:ERROR at \w+ of |ERROR collecting |\[doctest\] )?(?P<test>[^_ ].*?)) _+$'
- role: failure-header
  kind: test
  has-source-listing: true
  prefix: '_'
  pattern: '^_{1,3} (?P<message>(?:ERROR at \w+ of |ERROR collecting )?(?P<test>[^_ ].{40,}?)) _{1,3}$'
- role: error
  kind: test
  uses-frame-location: true
  pattern: '^E    *(?P<message>\S.*)'
  continuation: '^E(?:$| +)(?:(?:(?:CUDA|HIP) kernel errors|For debugging consider|Compile with `|Search for `).*)?(?P<message>.*)|^(?P<file>[^\s:]+):(?P<line>\d+): (?:[\w.]+(?:: .*)?|assert .*)$|^\w+ += '
- role: frame
  pattern: '^(?P<file>[^\s:]+\.py):(?P<line>\d+):(?: in \S+)?$'
  literals: ['.py:1', '.py:2', '.py:3', '.py:4', '.py:5', '.py:6', '.py:7', '.py:8', '.py:9']
- role: error
  kind: timeout
  pattern: '\+{9} (?P<message>Timeout) \++$|^Timeout \(\d+:\d\d:\d\d\)!$'
- role: unexplained-failure
  kind: crash
  keeps-kind: true
  pattern: 'worker .gw\d+. crashed while running .*'
- role: propagated-failure
  kind: crash
  pattern: '\] node down: Not properly terminated'
- role: unexplained-failure
  kind: test
  pattern: '^(?:FAILED|ERROR) (?:\[[\d.]+s\] )?(?P<test>[^\s:]+\.py\b\S*?(?:\[.*?\])?) - (?P<message>.*)'
- role: unexplained-failure
  kind: test
  keeps-kind: true
  pattern: '^(?:FAILED|ERROR) [^\s:]+\.(?:py(?:::\S|$)|\w+::\S)|^\[gw\d+\] (?:\[ *\d+%\] )?(?:FAILED|ERROR) |^\S+::\S.* (?:FAILED|ERROR)(?: +\[ *\d+%\])?$'
- role: propagated-failure
  kind: test
  pattern: '^FAILED(?: +\[ *\d+%\])?$|Interrupted: \d+ errors? during collection'
- role: case-passed
  pattern: '^\S+::\S.* (?:PASSED|XFAIL|XPASS|SKIPPED|RERUN)\b|^(?:\[gw\d+\] (?:\[ *\d+%\] )?)?(?:PASSED|XFAIL|XPASS|SKIPPED|RERUN)\b'
- role: error
  kind: test
  pattern: '^ERROR: (?:file or directory not found|not found): |^pytest: error: .*|^(?:FAIL|ERROR:) (?:Required test coverage|Coverage failure)'

# unittest
- role: ignore
  pattern: '^ImportError: Failed to import test module'
- role: failure-header
  kind: test
  pattern: '^(?:FAIL: |ERROR: |UNEXPECTED SUCCESS: )(?P<test>\w+) \([\w.]+\)'
- role: propagated-failure
  kind: test
  pattern: '^FAILED \((?:failures|errors|unexpected successes)=\d| \.\.\. (?:FAIL|ERROR)$|^FAIL$'
- role: section
  pattern: '^Ran \d+ tests? in '
- role: tool-passed
  prefix: OK
  pattern: '^OK \((?:skipped|expected failures)=.*\)$|^OK$'
- role: case-passed
  pattern: ' \.\.\. (?:ok|expected failure|skipped .*|ignored.*)$'
- role: case-passed
  prefix: ok
  pattern: '^ok$'

# doctest
- role: error
  kind: test
  uses-frame-location: true
  pattern: '^Failed example:$'
  terminator: '^\*\*\*\*'
- role: error
  kind: test
  pattern: '^(?P<file>[^\s:]+):(?P<line>\d+): (?P<message>DocTestFailure|UnexpectedException)$'

# GoogleTest
- role: section
  pattern: '^\[ RUN      \] (?P<test>\S+)'
- role: case-passed
  pattern: '^\[       OK \] (?P<test>\S+)'
- role: case-passed
  pattern: '^\[  SKIPPED \] |^\[  PASSED  \] '
- role: error
  kind: test
  pattern: '^(?:unknown file|(?P<file>[^\s:]+):(?P<line>\d+)): Failure(?P<message>)$'
  terminator: '^\[ |^\[[-=]{10}\]|: Failure$|Test +#\d+: '
- role: unexplained-failure
  kind: test
  keeps-kind: true
  pattern: '^\[  FAILED  \] '

# CTest
- role: case-passed
  pattern: 'Test +#(?P<ctest_id>\d+): .*(?:   Passed|\*\*\*Skipped|\*\*\*Not Run \(Disabled\))'
- role: failure-header
  kind: timeout
  pattern: 'Test +#(?P<ctest_id>\d+): (?P<test>.*?) \.*(?P<message>\*\*\*Timeout)'
- role: failure-header
  kind: crash
  pattern: 'Test +#(?P<ctest_id>\d+): (?P<test>.*?) \.+(?P<message>[\w ]*\*\*\*Exception:[A-Za-z ]*)'
- role: failure-header
  kind: test
  pattern: 'Test +#(?P<ctest_id>\d+): (?P<test>.*?) \.*(?P<message>(?:\*\*\*Failed|\*\*\*Not Run)[A-Za-z ]*)'
- role: section
  pattern: '^Start +(?P<ctest_id>\d+): '
- role: section
  pattern: '^Test project '
- role: tool-passed
  pattern: '^100% tests passed(?:, 0 tests failed)? out of'
- role: propagated-failure
  kind: test
  pattern: '^\d+% tests passed, [1-9]\d* tests failed|^Errors while running CTest|^No tests were found!!!.*error'

# Catch2, C++ doctest and Boost.Test
- role: error
  kind: test
  continues-on-indent: true
  pattern: '^(?P<file>[^\s:]+):(?P<line>\d+): (?P<message>FAILED:)$'
  continuation: '^(?P<message>(?:with expansion|with messages?|due to .*|explicitly with message):)$'
- role: error
  kind: test
  continues-on-indent: true
  pattern: '^(?P<file>[^\s:(]+)[:(](?P<line>\d+)\)?: (?:FATAL )?(?P<message>ERROR: (?:CHECK|REQUIRE|test case THREW).*|(?:fatal )?error: in ".*)'
- role: propagated-failure
  kind: test
  pattern: '^test cases: .*\| +[1-9]\d* failed$|^\[doctest\] Status: FAILURE|^\*\*\* \d+ failures? (?:is|are) detected'
- role: tool-passed
  pattern: '^All tests passed|^\[doctest\] Status: SUCCESS|^\*\*\* No errors detected'

# Rust
- role: failure-header
  kind: test
  pattern: '^---- (?P<test>.+) stdout ----$'
- role: recoverable-error
  kind: crash
  uses-frame-location: true
  pattern: "^thread '(?:main|<unnamed>)' (?:\\(\\d+\\) )?panicked at (?P<file>[^\\s:]+):(?P<line>\\d+):\\d+:(?P<message>)$"
  terminator: &panic_end '^note: |^stack backtrace:|^thread |^test |^ok$|^FAILED$|^failures:|^---- |^\+ |^error'
- role: recoverable-error
  kind: test
  uses-frame-location: true
  pattern: "thread '(?P<test>[^']+)' (?:\\(\\d+\\) )?panicked at (?P<file>[^\\s:]+):(?P<line>\\d+):\\d+:(?P<message>)$"
  terminator: *panic_end
- role: unexplained-failure
  kind: test
  keeps-kind: true
  pattern: '^test .* \.\.\. FAILED$|^FAIL \[ *[\d.]+s\] '
- role: propagated-failure
  kind: test
  pattern: '^test result: FAILED|^error: (?:test failed|doctest failed|test run failed)'
- role: tool-passed
  pattern: '^test result: ok\.'

# Automake, Meson, lit and Go
- role: unexplained-failure
  kind: timeout
  pattern: '^\d+/\d+ .* TIMEOUT +[\d.]+s|^TIMEOUT: \S+ :: '
- role: unexplained-failure
  kind: test
  keeps-kind: true
  pattern: '^FAIL: \S|^\d+/\d+ .* (?:FAIL|ERROR) +[\d.]+s|^not ok \d+ [^#]*$'
- role: error
  kind: test
  continues-on-indent: true
  pattern: '^--- FAIL: \S+'
- role: failure-header
  kind: test
  pattern: "^\\*+ (?P<message>TEST '(?P<test>.*)' FAILED) \\*+$"
- role: error
  kind: test
  pattern: '(?P<file>[^\s:]+):(?P<line>\d+):\d+: error: (?P<message>CHECK[\w-]*: .*)'
  literals: ['error: CHECK']

# nccl-tests and rccl-tests
- role: error
  kind: test
  pattern: '^# Out of bounds values : [1-9]\d* FAILED'
- role: tool-passed
  pattern: '^# Out of bounds values : 0 OK'
- role: unexplained-failure
  pattern: 'Test (?:NCCL|CUDA|HIP) failure .*'
- role: propagated-failure
  pattern: ' pid \d+: Test failure '

# CUDA's and HIP's samples, tox, nox and pre-commit
- role: unexplained-failure
  kind: test
  pattern: '\bResult = FAIL|^(?:TEST|Test) (?:FAILED|failed)[.!]*$|^FAILED!$'
- role: propagated-failure
  pattern: '^\S+: exit [1-9]\d* \([\d.]+ seconds\)|^nox > Command .* failed with exit code'
- role: failure-header
  pattern: '^\S.*\.\.\.\.Failed$'
