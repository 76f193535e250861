// A libhiprtc that compiles for the emulator, and stamps the code with its architecture.
#include <hip/hiprtc.h>

#include <cstring>
#include <string>

#include "emulated_gpus.h"

struct _hiprtcProgram { std::string source, code, log; };

extern "C" {

const char* hiprtcGetErrorString(hiprtcResult) { return "mock error"; }

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char*, int,
                                 const char**, const char**) {
    return *program = new _hiprtcProgram{source, "", ""}, HIPRTC_SUCCESS;
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char** options) {
    CodeHeader header{};
    for (int i = 0; i < count; i++) sscanf(options[i], "--offload-arch=%15s", header.architecture);
    std::string output;
    const auto sink = [](void* to, const char* bytes, size_t n) { ((std::string*)to)->assign(bytes, n); };
    if (!emulator_compile(program->source.c_str(), sink, &output)) {
        return program->log = output, HIPRTC_ERROR_COMPILATION;
    }
    memcpy(header.magic, CODE_MAGIC, sizeof CODE_MAGIC);
    header.bytes = output.size();
    return program->code = std::string((char*)&header, sizeof header) + output, HIPRTC_SUCCESS;
}

hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram p, size_t* n) { return *n = p->log.size(), HIPRTC_SUCCESS; }
hiprtcResult hiprtcGetProgramLog(hiprtcProgram p, char* to) { return p->log.copy(to, -1), HIPRTC_SUCCESS; }
hiprtcResult hiprtcGetCodeSize(hiprtcProgram p, size_t* n) { return *n = p->code.size(), HIPRTC_SUCCESS; }
hiprtcResult hiprtcGetCode(hiprtcProgram p, char* to) { return p->code.copy(to, -1), HIPRTC_SUCCESS; }
hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) { return delete *program, HIPRTC_SUCCESS; }

}
