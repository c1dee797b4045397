/* A libcuda.so.1 with no devices, which remembers cuInit. In a fork after that, its calls fail with error 3. */
#include <string.h>
#include <unistd.h>

int initialized;
static pid_t owner;

int cuInit(unsigned flags) {
    if (!initialized) owner = getpid();
    initialized = 1;
    return owner == getpid() ? 0 : 3;
}

int cuDriverGetVersion(int *version) { *version = 13020; return 0; }
int cuDeviceGetCount(int *count) { *count = 0; return owner == getpid() ? 0 : 3; }
static int unsupported(void) { return 801; }

int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, int *status) {
    *found = !strcmp(name, "cuInit") ? (void *)cuInit
        : !strcmp(name, "cuDriverGetVersion") ? (void *)cuDriverGetVersion
        : !strcmp(name, "cuDeviceGetCount") ? (void *)cuDeviceGetCount
        : !strcmp(name, "cuGetProcAddress") ? (void *)cuGetProcAddress_v2
        : (void *)unsupported;
    if (status) *status = 0;
    return 0;
}
