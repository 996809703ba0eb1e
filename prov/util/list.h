/* Circular lists. Unlike with <sys/queue.h>, an element can leave without knowing which list it is in, if any. */
#ifndef PROV_UTIL_LIST_H
#define PROV_UTIL_LIST_H

#include "util/basics.h"

struct list {
	struct list *next, *prev;
};

static inline void list_init(struct list *list)
{
	list->next = list->prev = list;
}

/* Of an element, true if it is in no list. */
static inline bool list_empty(const struct list *list)
{
	return list->next == list;
}

static inline void list_prepend(struct list *list, struct list *element)
{
	*element = (struct list){ list->next, list };
	list->next->prev = element;
	list->next = element;
}

static inline void list_append(struct list *list, struct list *element)
{
	list_prepend(list->prev, element);
}

static inline void list_remove(struct list *element)
{
	element->prev->next = element->next;
	element->next->prev = element->prev;
	list_init(element);
}

/* Moves all elements to a list that need not be initialised. */
static inline void list_move(struct list *to, struct list *from)
{
	list_prepend(from, to);
	list_remove(from);
}

/* Moves all elements of another list to the front, in their order. */
static inline void list_prepend_all(struct list *list, struct list *from)
{
	if (list_empty(from))
		return;
	from->prev->next = list->next;
	list->next->prev = from->prev;
	from->next->prev = list;
	list->next = from->next;
	list_init(from);
}

/* Removes the first element and returns it, or NULL. */
#define list_pop(list, type, field) ((type *)list_pop_at(list, offsetof(type, field)))

static inline void *list_pop_at(struct list *list, size_t offset)
{
	struct list *first = list->next;

	if (first == list)
		return NULL;
	list->next = first->next;
	first->next->prev = list;
	list_init(first);
	return (char *)first - offset;
}

/* The body may remove the current element, and no other. */
// NOLINTBEGIN(bugprone-macro-parentheses): a declaration cannot have them
#define list_for_each(type, element, list, field) \
	for (type *element = container_of((list)->next, type, field), *element##_next; \
	     &element->field != (list) && (element##_next = container_of(element->field.next, type, field), true); \
	     element = element##_next)
// NOLINTEND(bugprone-macro-parentheses)

#endif
