/* A stand-in for libnvidia-ml.so.1. A GPU's UUID says how it behaves. What is not here counts as unsupported. */
#include <string.h>
#include <unistd.h>

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "580.1"); return 0; }

int nvmlDeviceGetHandleByUUID(const char *uuid, char **device) {
    while (strstr(uuid, "wedged")) pause();
    *device = strdup(uuid);
    return strstr(uuid, "lost") ? 15 : 0;
}

int nvmlDeviceGetTotalEccErrors(char *device, int type, int counter, unsigned long long *count) {
    *count = strstr(device, "ecc") && type == 1 ? 2 : 0;
    return strstr(device, "consumer") ? 3 : 0;
}

int nvmlDeviceGetCurrentClocksEventReasons(char *device, unsigned long long *reasons) {
    *reasons = strstr(device, "hot") ? 0x40 : 0x01; /* 0x01 is an idle GPU */
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(char *device, unsigned *count, unsigned *processes) {
    *count = strstr(device, "held") != 0;
    if (*count && !processes) return 7;
    if (*count) processes[0] = 4242;
    return 0;
}
