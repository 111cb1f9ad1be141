#include "query.h"

#include <stdio.h>

enum { RUNNING = 2 };

struct Reply {
    JobAd *ad;
    char peer[56];
};

__attribute__((noinline)) JobAd *QueueClient::fetchAd(int cluster)
{
    JobAd *ad = new JobAd;
    ad->cluster = cluster;
    ad->status = RUNNING;
    snprintf(ad->attributes, sizeof ad->attributes, "ClusterId = %d", cluster);
    return ad;
}

// Leak: the reply is never deleted, and its ad is lost with it.
int QueueClient::query(int cluster)
{
    Reply *reply = new Reply;
    snprintf(reply->peer, sizeof reply->peer, "schedd-%d", ++queries);
    reply->ad = fetchAd(cluster);
    return reply->ad->status == RUNNING;
}
