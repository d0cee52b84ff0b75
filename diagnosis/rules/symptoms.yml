# Phrases that determine the kind, inside another rule's message or on a separate line.

# A line on which a program reports that it recovers from an error is not an error.
- role: recovered
  pattern: '[Rr]etrying|[Ww]ill retry|[Ff]alling back|[Ff]all(?:s )?back to|[Ii]gnoring|\(ignored\)|[Ss]kipping|[Cc]ontinuing|as expected|\b[Ee]xpected error|[Nn]on-?fatal|[Rr]ecovered|^[Tt]rying |[Uu]sing .*(?:instead|fallback)|^[Rr]educing |^[Hh]alving '
- role: plain
  pattern: '^(?:\[[^\]]*\] ?)?[\d :.,-]*(?:[\w.]+ - )?\[?(?:INFO|DEBUG|WARNING)\b'
# Warnings in the formats of glog and TensorFlow, and TensorFlow's message on a host without a GPU.
- role: plain
  pattern: '^\[?[WI]\d{3,8} \d\d:|^[\d :.-]+: [WI] |failed call to cuInit'
  literals: ['.cpp:', '.cc:']
- role: plain
  pattern: '\b(?:0|[Nn]o) uncorrectable '

- role: symptom
  kind: disk
  applies-to-compilers: true
  pattern: 'No space left on device|Disk quota exceeded|ENOSPC: |no space left on device|enough free space in|[Nn]ot enough (?:free )?(?:disk )?space|database or disk is full|[Ii]nsufficient disk space|more space needed on the'

- role: symptom
  kind: gpu-fault
  pattern: 'fallen off the bus|uncorrectable (?:ECC|NVLink) error|ECC error (?:was )?(?:detected|encountered)|ErrorECCUncorrectable|ErrorECCNotCorrectable|ECC_UNCORRECTABLE|ErrorNvlinkUncorrectable|GPU is lost|GPU requires reset|Unable to determine the device handle for GPU|RmInitAdapter failed|amdgpu.*(?:GPU reset begin|ring \S+ timeout|uncorrectable hardware error)|GPU Hang|ErrorDeviceLost|device lost from bus|MES failed to respon|over nvlink or a hardware error|[Uu]ncorrectable hardware errors? detected|Remapping Failure Occurred +: Yes|HSA_STATUS_ERROR_HW_EXCEPTION'

- role: symptom
  kind: gpu-memory
  pattern: '(?:CUDA|[Cc]uda|HIP|[Hh]ip|GPU|NCCL).*out of memory|(?:cuda|hip)ErrorMemoryAllocation|hipErrorOutOfMemory|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED|cupy\.cuda\.memory\.OutOfMemoryError|(?:torch|cuda)\.OutOfMemoryError|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor|HSA_STATUS_ERROR_OUT_OF_RESOURCES|Failed to CUDA calloc|rmm::out_of_memory|out_of_memory: CUDA|\.(?:cu|cuh|hip)\b.*out of memory|GPUassert: out of memory'
- role: symptom
  kind: gpu-memory
  pattern: '[Oo]ut of memory.*(?:\.(?:cu|cuh|hip)\b|\b(?:cuda|hip)Malloc| on (?:GPU|device))|[Oo]ut of (?:device|GPU) memory|XPU out of memory|out_of_memory: RMM|ErrorOutOfDeviceMemory|ResourceExhaustedError|miopenStatusAllocFailed|rocblas_status_memory_error|CL_MEM_OBJECT_ALLOCATION_FAILURE|Failed to CUDA malloc|(?:Cuda|HIP) memory space failed to allocate|(?:[Ff]ailed|[Uu]nable) to allocate .*\b(?:device memory|GPU memory|(?:CUDA|ROCm)\d buffer)|(?:[Ii]nsufficient|[Nn]ot enough) (?:device|GPU) memory|No available memory for the cache blocks|Free memory on device .* is less than'

- role: symptom
  kind: gpu-incompatible
  pattern: 'no kernel image is available|driver version is insufficient|[Dd]river/library version mismatch|invalid device function|unsupported toolchain|forward compatibility was attempted|driver on your system is too old|unsupported display driver / cuda driver|device kernel image is invalid|Unable to find code object|ErrorNoBinaryForGpu|ErrorInvalidDeviceFunction|ErrorNoKernelImageForDevice|ErrorInsufficientDriver|ErrorUnsupportedPtxVersion|CUDA_ERROR_(?:NO_BINARY_FOR_GPU|UNSUPPORTED_PTX_VERSION|SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED)|HSA_STATUS_ERROR_INVALID_ISA|_STATUS_ARCH_MISMATCH'
- role: symptom
  kind: gpu-incompatible
  pattern: 'Error(?:SystemDriverMismatch|CompatNotSupportedOnDevice|InvalidPtx|InvalidKernelImage|InvalidImage|StubLibrary|CallRequiresNewerDriver|SystemNotReady)|CUDA_ERROR_(?:INVALID_PTX|INVALID_IMAGE|STUB_LIBRARY|SYSTEM_NOT_READY)|PTX JIT compilation failed|system not yet initialized|driver is a stub library|not supported in the installed CUDA driver|No compatible code objects|HSA_STATUS_ERROR_INVALID_CODE_OBJECT|mismatch of architecture|requires? .*(?:compute|CUDA) capability|only supported on CUDA \d|version of Cuda that does not match|required version by CUDA|Installed CUDA version .* does not match|invalid value for --gpu-architecture'
- role: symptom
  kind: gpu-incompatible
  applies-to-compilers: true
  pattern: "Unsupported gpu architecture|[Uu]nsupported (?:HIP|CUDA) gpu architecture|invalid target ID|is not defined for option 'gpu-(?:name|architecture)'|Unsupported \\.version|unsupported (?:GNU|clang) version|Unknown CUDA arch|detected CUDA version .* mismatches|compiled with different CUDA (?:major )?versions|unsatisfied condition: cuda|Torch not compiled with CUDA|cuDNN version incompatibility|only supports Ampere GPUs|compiler and CUDA toolkit headers are incompatible|unsupported Microsoft Visual Studio version"
# No usable GPU: the job is incompatible with the host.
- role: symptom
  kind: gpu-incompatible
  pattern: "no (?:CUDA|ROCm)-capable device is detected|No (?:CUDA|HIP) GPUs are available|Found no NVIDIA driver|couldn't communicate with the NVIDIA driver|(?:cuda|hip)ErrorNoDevice|CUDA_ERROR_NO_DEVICE|could not select device driver|ROCk module is NOT loaded|Failed to initialize NVML|^No devices were found|Unable to open /dev/kfd|CUDA driver initialization failed|CUDA unknown error"

- role: symptom
  kind: out-of-memory
  pattern: "MemoryError\\b|std::bad_alloc|DefaultCPUAllocator: (?:can't allocate|not enough) memory|heap out of memory|java\\.lang\\.OutOfMemoryError|killed by signal: Killed|<Signals\\.SIGKILL|terminated with signal SIGKILL|running low on memory|Failed to CUDA host alloc|[Oo]ut of memory"
- role: symptom
  kind: out-of-memory
  applies-to-compilers: true
  pattern: 'Cannot allocate memory'

- role: symptom
  kind: crash
  pattern: 'illegal memory access|illegal instruction was encountered|misaligned address|unspecified launch failure|device-side assert triggered|ErrorIllegalAddress|ErrorLaunchFailure|CUDA_ERROR_(?:ILLEGAL_ADDRESS|LAUNCH_FAILED)|<Signals\.SIG(?:SEGV|ABRT|ILL|BUS)|with signal SIG(?:SEGV|ABRT)|killed by signal: (?:Segm|Bus)|SIGSEGV - Segmentation|too many resources requested for launch|invalid configuration argument|Error(?:IllegalInstruction|MisalignedAddress|LaunchOutOfResources|InvalidConfiguration)'

- role: symptom
  kind: network
  pattern: 'Connection refused|Could not resolve (?:host|proxy)|Couldn.t (?:resolve host|connect to server)|Could not connect to server|Temporary failure (?:in name resolution|resolving)|Name or service not known|Network is unreachable|No route to host|Connection timed out|Max retries exceeded with url|Read timed out|ReadTimeoutError|ConnectTimeout|CERTIFICATE_VERIFY_FAILED|SSL certificate problem|TLS handshake timeout|HTTP Error [45]\d\d|[45]\d\d (?:Client|Server) Error: |urlopen error|RemoteDisconnected|IncompleteRead|ConnectionResetError|Each download failed|error: downloading .* failed|Failed to clone repository|ECONNREFUSED|ECONNRESET|ETIMEDOUT|failed to lookup address|API rate limit exceeded|EAI_AGAIN|dial tcp|error sending request for url|Got completion (?:from peer .* )?with (?:error|status)|socketStartConnect: '
- role: symptom
  kind: network
  pattern: 'no socket interface found|socketPollConnect: |Call to ibv_(?:modify_qp|post_send) failed|EADDRINUSE|[Aa]ddress already in use|unexpected HTTP status: 5|50[234] (?:Bad Gateway|Service Unavailable|Gateway Time)|429 Too Many Requests|SSLError|SSL_ERROR_|NameResolutionError|socket\.gaierror|Failed to connect to \S+ port|spurious network error|ChecksumMismatchError|ChunkedEncodingError'

- role: symptom
  kind: timeout
  pattern: 'Timeout \(>[\d.]+s\)|Timeout >[\d.]+s|TimeoutExpired|TimeoutError|timed out after \d|launch timed out and was terminated|collective operation timeout|Timed out (?:after|waiting) \d|wait timeout after \d|Socket Timeout|DEADLINE_EXCEEDED'

- role: symptom
  kind: link
  pattern: 'symbol lookup error: |: undefined symbol: '
- role: symptom
  kind: dependency
  pattern: "No module named |ImportError: |ModuleNotFoundError|PackageNotFoundError|DistributionNotFound|cannot open shared object file|error while loading shared libraries|version `\\w+_[\\d.]+' not found|CUDA_HOME environment variable is not set|numpy\\.dtype size changed|was not found in the pkg-config search path"
- role: symptom
  kind: dependency
  pattern: "No such file or directory: '(?:\\S*/bin/[^/']+|nvcc|hipcc|ninja|cmake|make|git|gcc|g\\+\\+|c\\+\\+|nvidia-smi|rocminfo)'|Ninja is required to load|CMake must be installed|ROCM_HOME environment variable is not set|CUDA_HOME does not exist|compiled using NumPy 1\\.x cannot be run"
- role: symptom
  kind: docs
  applies-to-compilers: true
  pattern: 'warning treated as error, aborting now'

# These propagate the failure of another process or rank.
- role: wrapper
  pattern: 'CalledProcessError|returned non-zero exit status|Error compiling objects for extension|Error building extension|Cython\.Compiler\.Errors\.CompileError|ProcessRaisedException|ProcessExitedException|BrokenProcessPool|\(\d+ sub-exceptions?\)|See root cause above|execute_process failed'
- role: wrapper
  kind: network
  pattern: 'Connection reset by peer|Connection closed by (?:remote )?peer|remote process exited or there was a network error|ncclRemoteError'
- role: wrapper
  kind: crash
  pattern: 'unhandled (?:cuda|system) error|NCCL communicator was aborted'

# Any other error status of a GPU library.
- role: symptom
  kind: crash
  pattern: '(?:CUDA|Cuda|HIP|cuDNN|NCCL|MIOpen) (?:[Rr]untime )?(?:API )?[Ee]rror(?::| at | in| \d| #)|NCCL WARN (?:(?:Cuda|HIP) failure|(?:cu|hip)\w+ failed)|^GPUassert: |CU(?:BLAS|DNN|SPARSE|SOLVER)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED)'
