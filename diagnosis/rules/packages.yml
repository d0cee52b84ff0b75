# Package managers and downloads.

# pip, setuptools and uv
- role: tool-passed
  pattern: '^Successfully installed |^Successfully built |^Installed \d+ packages? in '
# setuptools continues after an optional extension fails to build.
- role: tool-passed
  pattern: '^warning: build_ext: building extension .* failed'
- role: ignore
  pattern: "^ERROR: pip's dependency resolver does not|^ERROR: Ignored the following|^note: This (?:error originates|is an issue)"
- role: recoverable-error
  kind: network
  keeps-kind: true
  pattern: '^WARNING: Retrying \(Retry\(.*? after (?P<message>connection broken by .*)'
- role: recoverable-error
  kind: network
  keeps-kind: true
  pattern: '^Could not fetch URL |^ERROR: HTTP error \d+ while getting'
- role: error
  kind: dependency
  pattern: '^ERROR: (?P<message>Cannot install .* conflicting dependencies\.)'
  terminator: '^To fix this|^ERROR|^Additionally'
- role: error
  kind: dependency
  pattern: '^ERROR: (?P<message>Could not find a version that satisfies the requirement \S+)'
- role: error
  kind: dependency
  continues-on-indent: true
  pattern: '^ERROR: (?P<message>(?:Package .* requires a different Python|.* is not a supported wheel on this platform|Could not open requirements file|Invalid requirement|THESE PACKAGES DO NOT MATCH THE HASHES|Could not install packages due to|Double requirement given|.*does not appear to be a Python project|Directory .* is not installable|Hashes are required).*)'
- role: error
  kind: dependency
  pattern: '^error: externally-managed-environment|^error: uninstall-(?:no-record-file|distutils)|^\S+ \S+ (?:has requirement .*, but you have |requires \S+, which is not installed\.$)'
- role: error
  kind: dependency
  continues-on-indent: true
  pattern: '^(?:× |error: )(?P<message>No solution found when resolving.*)'
  continuation: '^(?:╰─▶|├─▶|Caused by:|cause:) (?P<message>.*)'
- role: unexplained-failure
  kind: dependency
  pattern: '^ERROR: (?:No matching distribution found|ResolutionImpossible)|^Because .* version solving failed'
- role: propagated-failure
  is-duplicate-report: true
  pattern: '^ERROR: (?:ERROR: )?(?:Failed to build|Could not build wheels)|^error: failed-wheel-build'
- role: propagated-failure
  pattern: "^error: (?:subprocess-exited-with-error|metadata-generation-failed|legacy-install-failure)|^ERROR: (?:Failed building wheel|Command errored out)|^ERROR Backend subprocess exited|^× Failed to build|^\\*\\*\\* CMake (?:build|configuration) failed"
- role: unexplained-failure
  pattern: "^error: [Cc]ommand .* failed with exit (?:code|status)"
- role: error
  kind: dependency
  pattern: "^error: command '\\S+' failed: No such file|^error: invalid command 'bdist_wheel'|^error: can't find Rust compiler"

# conda and mamba
- role: error
  kind: dependency
  continues-on-indent: true
  pattern: '(?P<message>(?:PackagesNotFoundError|PackagesNotFoundInChannelsError|ResolvePackageNotFound|UnsatisfiableError|DependencyNeedsBuildingError|Could not solve for environment specs|Encountered problems while solving|EnvironmentNameNotFound|EnvironmentLocationNotFound|CondaToSNonInteractiveError|SpecsConfigurationConflictError|Cannot solve the request because of).*)'
  continuation: '^(?P<message>(?:- [^h]|The following package|├|└|│).*)'
- role: error
  kind: network
  pattern: '^(?:CondaHTTPError|CondaSSLError|UnavailableInvalidChannel): '
- role: recoverable-error
  kind: network
  pattern: 'libmamba .*(?:Download error|Multiple errors occurr?ed|Subdir .* not loaded)'
- role: propagated-failure
  pattern: '^× error Script failed with status|^CondaEnvException: Pip failed'
- role: tool-passed
  pattern: '^Executing transaction: .*done$|^Transaction finished'

# apt and dnf
- role: error
  kind: dependency
  continues-on-indent: true
  pattern: '^The following packages have unmet dependencies:|^error: Failed build dependencies:'
- role: error
  kind: dependency
  pattern: "^E: (?:Unable to locate package|Package .* has no installation candidate|Version .* was not found)|^No matching package to install|^No match for argument: |^Error: Unable to find a match|nothing provides \\S+.* needed by"
- role: error
  kind: network
  pattern: '^E: Failed to fetch |Failed to download metadata for repo'
- role: ignore
  pattern: '^W: (?:Failed to fetch|Some index files)'
- role: unexplained-failure
  kind: dependency
  pattern: '^E: (?:Unable to correct problems|Sub-process|Could not get lock|The repository)'

# curl, wget, git and container registries
- role: recoverable-error
  kind: network
  pattern: 'curl: \((?:[5-7]|18|22|28|35|5[256]|60|92)\) .*|\d ERROR [45]\d\d: |^wget: unable to resolve|fatal: unable to access .*|^error: RPC failed|^fatal: (?:early EOF|the remote end hung up|Could not read from remote)|^ssh: connect to host|toomanyrequests: '
  keeps-kind: true
- role: case-passed
  pattern: ' saved \[\d+(?:/\d+)?\]$'
- role: recoverable-error
  kind: dependency
  pattern: 'manifest unknown|pull access denied for|manifest for \S+ not found'
