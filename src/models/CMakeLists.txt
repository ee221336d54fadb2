bevatron_layer(models USES objectives)
