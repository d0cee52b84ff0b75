# As in ROCm's own libraries, the C++ compiler is hipcc. Pass --offload-arch in CMAKE_CXX_FLAGS,
# because CMake's compiler checks need it too. Without it, hipcc queries the host's GPUs.
cmake_minimum_required(VERSION 3.18)
project(hipblocks VERSION 1.0.0 LANGUAGES CXX)

add_library(hipblocks SHARED src/scale.cpp src/sum.cpp)
target_include_directories(hipblocks PUBLIC include)
target_compile_features(hipblocks PRIVATE cxx_std_17)
target_compile_options(hipblocks PRIVATE -Wall)
install(TARGETS hipblocks DESTINATION lib)
install(FILES include/hipblocks.h DESTINATION include)
