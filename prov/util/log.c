#include "util/log.h"

struct fi_provider srd_provider = { .version = FI_VERSION(0, 1), .name = "srd" };
struct fi_provider srd_efa_provider = { .name = "efa" };
