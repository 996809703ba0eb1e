/* fi_getinfo() returns the fabrics and domains that are open, and takes them as hints. */
#include "checked.h"

#define EXPECT(condition) check((condition) ? 0 : -FI_EOTHER, #condition)

/* The first result, which is the rdm path's unless the objects rule that out; or NULL. */
static struct fi_info *find(struct fid_fabric *fabric, struct fid_domain *domain)
{
	struct fi_info *hints = hints_for(FI_MSG), *list = NULL;

	hints->domain_attr->mr_mode |= FI_MR_LOCAL;
	hints->fabric_attr->fabric = fabric;
	hints->domain_attr->domain = domain;
	fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &list);
	fi_freeinfo(hints);
	return list;
}

static int names(const struct fi_info *info, const struct fid_fabric *fabric, const struct fid_domain *domain)
{
	return info && info->fabric_attr->fabric == fabric && info->domain_attr->domain == domain;
}

int main(void)
{
	struct fi_info *rdm = find(NULL, NULL), *direct = rdm->next;
	struct fid_fabric *first, *second, *other;
	struct fid_domain *domain;

	EXPECT(names(rdm, NULL, NULL));
	CHECK(fi_fabric(rdm->fabric_attr, &first, NULL));
	CHECK(fi_fabric(rdm->fabric_attr, &second, NULL));
	EXPECT(names(find(NULL, NULL), first, NULL) && names(find(NULL, NULL)->next, NULL, NULL));
	EXPECT(names(find(second, NULL), second, NULL) && !find(second, NULL)->next);

	CHECK(fi_domain(second, rdm, &domain, NULL));
	EXPECT(names(find(NULL, NULL), second, domain) && names(find(NULL, domain), second, domain));
	EXPECT(names(find(second, domain), second, domain) && names(find(first, NULL), first, NULL));
	EXPECT(!find(first, domain));

	CHECK(fi_fabric(direct->fabric_attr, &other, NULL));
	EXPECT(names(find(other, NULL), other, NULL) && !strcmp(find(other, NULL)->fabric_attr->name, "srd-direct"));

	/* A domain that takes no lock is of no use to a caller with threads. */
	CHECK(fi_close(&domain->fid));
	rdm->domain_attr->threading = FI_THREAD_DOMAIN;
	CHECK(fi_domain(second, rdm, &domain, NULL));
	EXPECT(names(find(NULL, NULL), first, NULL));

	CHECK(fi_close(&domain->fid));
	CHECK(fi_close(&first->fid));
	EXPECT(names(find(NULL, NULL), second, NULL));
	CHECK(fi_close(&second->fid));
	EXPECT(names(find(NULL, NULL), NULL, NULL));
	puts("all hold");
	return 0;
}
