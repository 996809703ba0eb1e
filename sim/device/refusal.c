#include "device/refusal.h"

#include <stdarg.h>
#include <stdio.h>

__thread char sim_refusal_reason[MAX_REASON];

void sim_refusal_explain(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(sim_refusal_reason, sizeof(sim_refusal_reason), format, arguments);
	va_end(arguments);
}
