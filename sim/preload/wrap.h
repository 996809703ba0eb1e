#ifndef SIM_PRELOAD_WRAP_H
#define SIM_PRELOAD_WRAP_H

/*
 * Puts the function called name into a table of verbs, and keeps the one that was there in originals. It leaves alone a
 * pointer that is empty, wrapped already, or from another driver than the first.
 */
#define WRAP(originals, table, name) \
	do { \
		if (!(originals).name) \
			(originals).name = (table)->name; \
		if ((originals).name && (table)->name == (originals).name) \
			(table)->name = name; \
	} while (0)

#endif
