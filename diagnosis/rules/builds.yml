# Build systems, package builders and documentation generators.

# CMake
- role: error
  kind: configure
  continues-on-indent: true
  pattern: '^CMake Error (?:\(dev\) )?(?:at|in) (?P<file>[^:]+?)(?::(?P<line>\d+)(?: \(\w+\))?)?:(?P<message>)$'
- role: error
  kind: configure
  pattern: '^CMake Error: (?P<message>.*)'
- role: propagated-failure
  kind: configure
  pattern: '^-- Configuring incomplete, errors occurred|^CMake Generate step failed'
- role: tool-passed
  pattern: '^-- Build files have been written to'
- role: case-passed
  pattern: '^-- (?:Performing Test .* - |Looking for .* - |Check.* - |Could NOT find )'

# Autoconf and Meson
- role: error
  kind: configure
  pattern: '^configure(?:\.ac)?(?::\d+)?: error: (?P<message>.*)'
  continuation: '^configure: error: (?P<message>.*)'
- role: case-passed
  pattern: '^checking .*\.\.\. (?:yes|no|none needed)$|^configure:\d+: (?:result: |\$\? = )'
- role: tool-passed
  pattern: '^config\.status: creating '
- role: error
  kind: configure
  pattern: '^(?P<file>\S*meson\.build):(?P<line>\d+):\d+: ERROR: (?P<message>.*)'

# ninja and make
- role: propagated-failure
  pattern: '^FAILED: Build did NOT complete'
- role: failure-header
  pattern: '^FAILED: (?:\[code=\d+\] )?\S+'
- role: error
  kind: configure
  pattern: '^ninja: (?:error|fatal): (?P<message>.*)'
- role: propagated-failure
  is-duplicate-report: true
  pattern: '^ninja: build stopped: '
- role: case-passed
  pattern: 'make(?:\[\d+\])?: \[.*\] Error \d+ \(ignored\)'
- role: unexplained-failure
  kind: out-of-memory
  pattern: 'make(?:\[\d+\])?: \*\*\* \[.*\] (?:Killed|Error 137)'
- role: unexplained-failure
  kind: crash
  pattern: 'make(?:\[\d+\])?: \*\*\* \[.*\] (?:Segmentation fault|Aborted|Illegal instruction|Bus error|Floating point|Error 13[49])'
# Exit code 2 comes from a recursive make.
- role: propagated-failure
  is-duplicate-report: true
  pattern: 'make(?:\[\d+\])?: \*\*\* \[.*\] Error 2$'
- role: propagated-failure
  pattern: 'make(?:\[\d+\])?: \*\*\* (?:\[.*\] |Waiting for unfinished|Deleting )|not remade because of errors'
- role: error
  kind: configure
  pattern: '^(?:\S*make(?:\[\d+\])?|(?P<file>[^\s:]+):(?P<line>\d+)): \*\*\* (?P<message>No rule to make target.*|.*  Stop\.)'

# Cargo, Bazel and Gradle
- role: tool-passed
  pattern: '^Finished (?:`\w+` profile|dev|release|test) |^INFO: Build completed successfully'
- role: error
  kind: dependency
  pattern: '^error: (?:failed to select a version|no matching package named|package .* cannot be built because it requires rustc)'
- role: unexplained-failure
  pattern: '^> Task \S+ FAILED$'
- role: failure-header
  kind: configure
  pattern: '^error: failed to run custom build command'

# Portage, rpmbuild, dpkg and Docker
- role: tool-passed
  pattern: '^>>> (?:Source (?:unpacked|prepared|configured|compiled)|Completed (?:installing|testing))'
- role: unexplained-failure
  kind: configure
  pattern: '^\* (?P<message>ERROR: \S+ failed \((?:configure|prepare|setup|pretend) phase\):)'
  continuation: &reason '^\*   (?P<message>.*)'
- role: unexplained-failure
  kind: test
  pattern: '^\* (?P<message>ERROR: \S+ failed \(test phase\):)'
  continuation: *reason
- role: unexplained-failure
  pattern: '^\* (?P<message>ERROR: \S+ failed \(\w+ phase\):)'
  continuation: *reason
- role: error
  kind: dependency
  pattern: '^emerge: there are no ebuilds (?:built with USE flags )?to satisfy|^!!! All ebuilds that could satisfy|^!!! Multiple package instances within a single|^!!! The ebuild selected to satisfy'
- role: error
  kind: dependency
  pattern: '^The following (?:USE|keyword|mask|license) changes are necessary to proceed'
  terminator: '^Use --autounmask|^Autounmask changes|^Would you like'
- role: error
  kind: dependency
  pattern: '^\* (?P<message>Error: (?:circular dependencies|The above package list contains packages which cannot).*)'
- role: error
  pattern: '^!!! Digest verification failed|^\* (?P<message>ACCESS DENIED: .*|Package \S+ NOT merged due to file collisions)'
- role: error
  pattern: '^\* -+ (?P<message>SANDBOX ACCESS VIOLATION) SUMMARY'
  continuation: '^[PC]: (?P<message>.*)|^[FSAR]: |^\* LOG FILE|^VERSION |^FORMAT: '
- role: error
  kind: disk
  pattern: '^\* There is NOT at least .* disk space'
- role: error
  kind: out-of-memory
  pattern: '^\* There is NOT at least .* RAM'
- role: propagated-failure
  pattern: '^>>> Failed to emerge '
- role: unexplained-failure
  kind: network
  pattern: "^!!! Couldn't download "
- role: recoverable-error
  pattern: "Hunk #\\d+ FAILED at|^\\d+ out of \\d+ hunks? (?:FAILED|ignored)|^can't find file to patch|^error: patch failed: |Reversed \\(or previously applied\\) patch detected"
- role: failure-header
  pattern: '^RPM build errors:'
- role: propagated-failure
  pattern: '^error: Bad exit status from |^dpkg-buildpackage: error: |^dh_\w+: error: |^ERROR: (?:failed to (?:build: failed to )?solve: )?process .* did not complete successfully|returned a non-zero code: \d'

# Sphinx and MkDocs
- role: unexplained-failure
  kind: docs
  pattern: '^Aborted with \d+ warnings in strict mode'
- role: error
  kind: docs
  pattern: '^(?:sphinx\.errors\.SphinxWarning: |Warning, treated as error:)(?:(?P<file>[^\s:]+):(?P<line>\d+):)?(?P<message>.*)'
  continuation: '^(?P<file>[^\s:]+):(?:docstring of \S+:)?(?:(?P<line>\d+):)?(?P<message>\S.*)'
  literals: [SphinxWarning, 'Warning, treated']
- role: promotable-warning
  kind: docs
  keeps-kind: true
  pattern: '(?P<file>[^\s:]+\.\w+|<unknown>)(?::docstring of [^\s:]+)?(?::(?P<line>\d*))?: (?:WARNING|ERROR|CRITICAL): (?P<message>.*)'
- role: promotable-warning
  kind: docs
  keeps-kind: true
  pattern: '^WARNING: (?P<message>(?:autodoc|autosummary|html_|failed to reach any|toctree|Failed to import|unsupported theme|cannot cache|extension|The config value).*)'
- role: propagated-failure
  kind: docs
  pattern: '^build finished with problems'
- role: unexplained-failure
  kind: docs
  pattern: '^The full traceback has been saved in'
- role: tool-passed
  pattern: '^build succeeded(?:, \d+ warnings?)?\.'
- role: error
  kind: docs
  pattern: '^(?:(?:Extension|Configuration|Theme|Application|Sphinx|Encoding|Recursion|Notebook|Sphinx parallel build) error|reST markup error)(?: \(\S+\))?:$'
  uses-frame-location: true
  continuation: &traceback '^Traceback|^File "(?P<file>[^"]+)", line (?P<line>\d+)|^(?P<message>\w+Error: .*)'
  terminator: '^\+ |make.*\*\*\*|^Process completed|^Versions$'
- role: error
  kind: docs
  continues-on-indent: true
  uses-frame-location: true
  pattern: '^sphinx\.errors\.\w+: .*'
  continuation: *traceback
- role: error
  kind: docs
  pattern: '\(\s*(?P<file>\S+): line +(?P<line>\d+)\) (?P<message>broken .*)'
