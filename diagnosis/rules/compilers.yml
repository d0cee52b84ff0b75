# Compilers and linkers.

# Feature probes of build systems, which are expected to fail.
- role: ignore
  pattern: '(?:conftest\.(?:c|cc|cpp|o)\b|/CMakeTmp/|/CMakeScratch/|cmTC_|meson-private/).*(?:error|undefined)'

- role: gpu-target
  pattern: '^\d+ (?:warnings? and \d+ )?errors? generated(?: when compiling for (?:host|(?P<target>\w+)))?'

- role: compiler-command
  pattern: '^\S*(?:cc -|g\+\+ -|c\+\+ -|clang -|gfortran -)'

# Follow-up messages that have the format of an error
- role: ignore
  pattern: 'too many errors emitted|^compilation terminated\.|errors? detected in the compilation of|warnings being treated as errors|Ptx assembly aborted due to errors|^error: aborting due to '
- role: propagated-failure
  kind: compile
  pattern: '^error: could not compile [^(]*(?:\([\w "-]+\))?(?: due to .*)?$'
- role: unexplained-failure
  kind: link
  pattern: 'error: ld returned \d+ exit status|(?:link|linker) command failed with exit code|^error: linking with .* failed'
- role: propagated-failure
  kind: link
  pattern: 'final link failed: bad value'

# The compiler crashed or was killed. SIGKILL nearly always comes from the kernel's OOM killer.
- role: error
  kind: out-of-memory
  pattern: 'Killed signal terminated program|internal compiler error: Killed|unable to execute command: Killed|died due to signal 9|terminated with signal 9|^\S+: out of memory allocating |^virtual memory exhausted|LLVM ERROR: out of memory|signal: 9, SIGKILL|[Mm]emory exhausted|(?:nvcc|ptxas) (?:fatal|error) +: Memory allocation failure'
- role: error
  kind: crash
  keeps-kind: true
  pattern: '(?:(?P<file>[^\s:]+):(?P<line>\d+):\d+: )?(?P<message>internal compiler error: .*)'
- role: error
  kind: crash
  pattern: 'unable to execute command: (?:Segmentation|Abort|Illegal|Bus)|died due to signal \d+|terminated with signal \d+|^LLVM ERROR: |^fatal error: error in backend: '
- role: unexplained-failure
  kind: crash
  pattern: 'command failed due to signal|frontend command failed with exit code 1[3-9]\d|^PLEASE submit a bug report'

# Linkers
- role: ignore
  pattern: ': in function `|more undefined references to'
- role: error
  kind: link
  pattern: '(?:(?P<file>[^\s:]+):(?P<line>\d+):(?:\(\S+\):)? )?(?P<message>undefined reference to .*|multiple definition of [^;]*|relocation truncated to fit.*)'
- role: error
  kind: link
  pattern: '(?:^|[/ -])(?:ld\.lld|ld64\.lld|lld|mold|ld\.gold|ld)(?:-\d+)?: (?:fatal )?error: (?P<message>.*)'
  continuation: '^>>> (?:referenced by \S+ \((?P<file>[^\s:]+):(?P<line>\d+)\))?'
- role: error
  kind: link
  pattern: '\bld(?:\.bfd|\.gold)?: (?P<message>cannot find .*|cannot open .*|.*can not be used when making a.*|.*error adding symbols.*|final link failed.*|.*file format not recognized.*|unrecognized option.*|.*undefined symbol.*|library not found.*|.*is referenced by DSO|.*will not fit in region.*|read-only segment has dynamic.*|failed to convert GOTPCREL.*)'
- role: error
  kind: link
  pattern: '^\S+: file not recognized: |\bld:\S+: syntax error'
- role: error
  kind: link
  pattern: '^nvlink (?:error|fatal) +: (?P<message>.*)'

# nvcc and ptxas
- role: error
  kind: compile
  pattern: '(?P<file>[^\s(]+)\((?P<line>\d+)\): (?:catastrophic |fatal |internal )?error(?: #\d+(?:-D)?| C\d+)?: (?P<message>.*)'
- role: error
  kind: compile
  pattern: '^(?:nvcc|ptxas|fatbinary|cicc) (?:fatal|error) +: (?P<message>.*)'
- role: error
  kind: compile
  pattern: '^ptxas (?P<file>\S+), line (?P<line>\d+); (?:error|fatal) +: (?P<message>.*)'

# NVIDIA's HPC SDK
- role: error
  kind: compile
  pattern: '^NV(?:FORTRAN|C\+\+)-[SF]-\d+-(?P<message>.*?)(?: +\((?P<file>[^\s:]+): (?P<line>\d+)\))?$'
- role: error
  kind: compile
  pattern: '^"(?P<file>[^"]+)", line (?P<line>\d+): (?:catastrophic )?error(?: #\d+)?: (?P<message>.*)'

# gfortran prints the source location on a separate line.
- role: frame
  pattern: '^(?P<file>[^\s:]+\.[fF](?:90|95|03|08)):(?P<line>\d+):[\d-]+:$'
- role: error
  kind: compile
  uses-frame-location: true
  pattern: '^(?:Fatal )?Error: (?P<message>.* at \(1\).*)'

# gcc, clang, hipcc and the assembler
- role: error
  pattern: '(?P<file>[^\s:]+\.pyi?):(?P<line>\d+):(?:\d+:)? error: (?P<message>.*)'
- role: error
  kind: compile
  pattern: '(?P<file>[^\s:]+):(?P<line>\d+):(?:\d+:)? (?:(?:fatal )?error|(?:Fatal )?Error|sorry, unimplemented): (?P<message>.*)'
- role: error
  kind: compile
  pattern: '^(?:\S*(?:gcc|g\+\+|c\+\+|cc|clang|clang\+\+|cc1|cc1plus|lto1|lto-wrapper|gfortran|f951|icpx|icx)(?:-[\d.]+)?|<command-line>|<built-in>|\S+\.[sS]): (?:(?:fatal )?error|Fatal error): (?P<message>.*)'
- role: error
  kind: compile
  pattern: '^error: (?P<message>(?:<unknown>:0:0: |local memory \(|stack frame size|unknown target CPU|invalid (?:value|argument)).*)'

# Cython
- role: error
  kind: compile
  pattern: '^(?P<file>[^\s:]+(?:\.pyx|\.pxd|\.pxi)):(?P<line>\d+):\d+: (?P<message>.*)'

# rustc
- role: error
  kind: compile
  pattern: '^error\[E\d+\]: (?P<message>.*)'
  continuation: '^--> (?P<file>[^\s:]+):(?P<line>\d+)'
