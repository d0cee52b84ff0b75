# Messages that programs print when they terminate abnormally.

# Python
- role: frame
  pattern: 'Traceback \(most recent call last\):$'
- role: frame
  continues-on-indent: true
  pattern: '^File "(?P<file>[^"]+)", line (?P<line>\d+)(?P<entry>, in (?:<module>|_run_module_as_main|_bootstrap)$)?'
- role: exception-chain
  pattern: '^During handling of the above exception|^The above exception was the direct cause'
- role: false-positive
  continues-on-indent: true
  pattern: '^Exception ignored (?:in|while|on)'
  continuation: '^Traceback|^[\w.]+(?:Error|Exception)\b'
- role: propagated-failure
  pattern: '\.ChildFailedError:|failed \(exitcode: (?:[1-9]\d*|-15)\) local_rank'
- role: unexplained-failure
  kind: crash
  pattern: '(?P<message>failed \(exitcode: -(?:[4678]|11)\) local_rank: \d+)'
- role: unexplained-failure
  kind: out-of-memory
  pattern: '(?P<message>failed \(exitcode: -9\) local_rank: \d+)'
- role: recoverable-error
  kind: compile
  uses-frame-location: true
  pattern: '^(?:SyntaxError|IndentationError|TabError): '
- role: recoverable-error
  kind: test
  uses-frame-location: true
  pattern: '^AssertionError\b'
  continuation: '^(?P<message>(?:Mismatch|Greatest \w+ difference|Max \w+ difference|Not equal to tolerance|Arrays are not|ACTUAL: |DESIRED: |[xy]: array|\[\d.*\(ACTUAL\)|First \d+ mismatches).*)'
- role: recoverable-error
  uses-frame-location: true
  pattern: '^(?:[A-Za-z_]\w*\.)*(?:[A-Z_]\w*)?(?:\wError|Exception)(?:: .*|:?$)'
  continuation: '^(?P<message>(?:Last error:|nccl[A-Z]\w+: |Cuda failure|Duplicate GPU|socket\w+: |Failed to CUDA|Error while creating shared|NET/).*)'
- role: recoverable-error
  uses-frame-location: true
  ends-traceback: true
  pattern: '^(?:[A-Za-z_]\w*\.)*[A-Z_]\w*[a-z]\w*(?:: .*|:?$)'
- role: error
  kind: crash
  pattern: 'Fatal Python error: .*'

# Sanitizers
- role: error
  kind: crash
  pattern: '==(?:ERROR|WARNING): (?P<message>\w+Sanitizer: .*?)(?: at pc .*| \(pc .*)?$'
- role: error
  kind: crash
  pattern: '^SUMMARY: (?P<message>ThreadSanitizer: .*)'
- role: recoverable-error
  kind: crash
  pattern: '(?P<file>[^\s:]+):(?P<line>\d+):\d+: (?P<message>runtime error: .*)'
- role: error
  kind: crash
  pattern: '^========= (?P<message>(?:Invalid __\w+__|Error: Race|Uninitialized __\w+__|Barrier error|Leaked \d|Out-of-range |Illegal instruction).*)'
  continuation: '^========= +at .* in (?P<file>[^\s:]+):(?P<line>\d+)'
- role: error
  kind: crash
  pattern: '^==\d+== (?P<message>Invalid (?:read|write|free).*)'
- role: unexplained-failure
  kind: crash
  pattern: '^==(?:\d+|=====)== ERROR SUMMARY: [1-9]'
- role: ignore
  pattern: ' ERROR SUMMARY: 0 '

# C and C++
- role: error
  kind: crash
  pattern: '(?P<file>[^\s:]+):(?P<line>\d+): .*?(?P<message>Assertion (?:`|''|‘).*failed)'
- role: error
  kind: crash
  pattern: 'terminate called (?:after throwing an instance of|without an active).*'
  continuation: '^(?P<message>what\(\): .*)'
- role: error
  kind: crash
  pattern: '^(?:double free or corruption|free\(\): (?:invalid|double)|malloc\(\): |munmap_chunk\(\): |realloc\(\): invalid|corrupted (?:size|double-linked))|\*\*\* (?:stack smashing|buffer overflow) detected|has overflowed its stack|^F\d{4,8} .*Check failed: |^\S+:\d+: GGML_ASSERT\(|^Fortran runtime error: '
- role: error
  kind: out-of-memory
  pattern: '^memory allocation of \d+ bytes failed|Detected \d+ oom[-_]kill event'

# Aborts in GPU runtimes
- role: error
  kind: crash
  pattern: 'Memory access fault by GPU.*|Queue aborting with status.*|[Aa]borting with error : (?P<message>HSA_STATUS_ERROR.*)'
- role: error
  kind: gpu-fault
  pattern: 'HW Exception by GPU node.*'
- role: error
  kind: gpu-incompatible
  pattern: 'hipErrorNoBinaryForGpu: .*|rocBLAS error: (?:Cannot read|Could not load) .*'
- role: error
  kind: timeout
  keeps-kind: true
  pattern: "(?P<message>Watchdog caught collective operation timeout.*|ProcessGroupNCCL's watchdog got stuck.*)"

# The kernel log. Xid 13, 31, 43 and 45 indicate application errors, not hardware faults.
- role: recoverable-error
  kind: gpu-fault
  keeps-kind: true
  pattern: '(?P<message>NVRM: Xid \(\S+\): (?:48|6[1-4]|74|79|9[245]|119|12[03]|140|143|149)\b.*)'
- role: possible-error
  kind: crash
  keeps-kind: true
  pattern: '(?P<message>NVRM: Xid \(\S+\): (?:13|31|43)\b.*)'
- role: recoverable-error
  kind: out-of-memory
  keeps-kind: true
  pattern: '(?P<message>(?:Out of memory|cgroup out of memory): Kill(?:ed)? process.*)'

# Shells and launchers
- role: unexplained-failure
  kind: out-of-memory
  pattern: '^Killed$|: line \d+: +\d+ Killed\b|exited on signal 9 |exits with return code = -9$|KILLED BY SIGNAL: 9|\bOOMKilled\b *$|^srun: error: .*(?:Out Of Memory|Killed)'
- role: unexplained-failure
  kind: crash
  pattern: '^(?:Segmentation fault|Aborted|Illegal instruction|Bus error|Floating point exception)(?:$| *\(core dumped\))|: line \d+: +\d+ (?:Segmentation fault|Aborted|Illegal instruction|Bus error|Floating point exception)|exited on signal \d+ |exits with return code = -(?:[4678]|11)$|EXIT STRING: (?:Segmentation|Aborted)|Caught signal \d+ \(|\] Signal: \w.* \(\d+\)$|\(signal: \d+, SIG|Received signal: SIG(?:SEGV|BUS|ABRT|ILL|FPE)'
- role: error
  pattern: '^There are not enough slots available in the system'
- role: propagated-failure
  pattern: '^(?:mpirun|mpiexec|prterun) detected that one or more|^Primary job +terminated normally, but|exits with return code = [1-9]|^MPI_ABORT was invoked|^srun: error: .*Exited with exit code'
- role: recoverable-error
  kind: dependency
  pattern: ': command not found$|^\S*sh: (?:line )?\d+: \S+: not found$|^\S*make(?:\[\d+\])?: \S+: (?:No such file or directory|Command not found)$|^(?:/usr/bin/)?env: \S+: No such file|executable file not found in'
- role: recoverable-error
  pattern: '^\S+: (?:line )?\d+: .*(?:No such file or directory|Permission denied|unbound variable|[Ss]yntax error|bad interpreter|cannot execute|Exec format error)'

# Linters
- role: recoverable-error
  pattern: '^(?P<file>[^\s:]+\.pyi?):(?P<line>\d+):\d+: (?P<message>[A-Z]{1,3}\d{3,4}:? .*)'
  literals: ['.py:1', '.py:2', '.py:3', '.py:4', '.py:5', '.py:6', '.py:7', '.py:8', '.py:9', '.pyi:']
