bevatron_layer(train USES checkpoint pipeline)
